#pragma once

#include <chrono>
#include <span>
#include <string>
#include <vector>

#include "common/base/descriptor_socket.h"

namespace gpumemd::server {

// The daemon's end of server/keeper/protocol.h. Not thread-safe.
//
// Changes for a keeper that has fallen silent are sent without waiting. They stay in the socket,
// and the keeper carries them out when it runs again, even if the daemon has ended by then.
class KeeperLink {
 public:
  // A keeper that takes longer over one request counts as silent.
  static constexpr std::chrono::seconds kTimeout{2};

  struct Listed {
    std::string key;
    std::size_t descriptors = 0;
  };

  // Fails with kUnreachable if no keeper is there, kBusy if it has another daemon, and kTimeout if
  // it is silent.
  static absl::StatusOr<KeeperLink> Connect(const std::string& path);
  // Attaches over a socket that is already connected. `credentials` go with the hello.
  static absl::StatusOr<KeeperLink> Greet(UniqueFd socket, std::span<const UniqueFd> credentials);

  // Reads the replies that have come late, and returns whether the connection is still open. If a
  // request failed and it is, the keeper refused that request and changed nothing.
  bool Alive();
  // Whether some requests are unanswered.
  bool silent() const { return unanswered_ > 0; }

  // Each returns true if the keeper has confirmed the change, and false if it waits in the socket.
  absl::StatusOr<bool> Put(const std::string& key, std::span<const UniqueFd> descriptors);
  absl::StatusOr<bool> Remove(const std::string& key);

  absl::StatusOr<std::vector<Listed>> List();
  absl::StatusOr<std::vector<UniqueFd>> Get(const Listed& record);
  // How many descriptors the keeper can hold.
  absl::StatusOr<std::uint64_t> Capacity();

 private:
  explicit KeeperLink(UniqueFd socket) : socket_(std::move(socket)) {}

  // Fails with kTimeout if the keeper is or falls silent. The request is then waiting.
  absl::StatusOr<Packet> Ask(std::string_view request, std::span<const UniqueFd> descriptors = {});
  // For a request that may be left waiting. Returns whether it was answered.
  absl::StatusOr<bool> Tell(std::string_view request, std::span<const UniqueFd> descriptors = {});
  absl::Status Disconnect(const absl::Status& cause);

  UniqueFd socket_;
  std::size_t unanswered_ = 0;
};

}  // namespace gpumemd::server
