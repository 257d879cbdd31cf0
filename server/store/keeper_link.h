#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/descriptor_socket.h"

namespace gpumemd::server {

// The daemon's end of server/keeper/protocol.h. Not thread-safe.
class KeeperLink {
 public:
  // A keeper that takes longer over one request counts as away.
  static constexpr std::chrono::seconds kTimeout{2};

  struct Listed {
    std::string key;
    std::size_t descriptors = 0;
  };

  // Fails with kUnreachable if no keeper is there, and kBusy if it has another daemon.
  static absl::StatusOr<KeeperLink> Connect(const std::string& path);

  // Whether the keeper is still there and has answered everything. After an error that leaves this
  // true, the keeper has refused, and changed nothing.
  bool Alive();

  absl::Status Put(const std::string& key, std::span<const UniqueFd> descriptors);
  absl::Status Remove(const std::string& key);
  absl::StatusOr<std::vector<Listed>> List();
  absl::StatusOr<std::vector<UniqueFd>> Get(const Listed& record);

 private:
  explicit KeeperLink(UniqueFd socket) : socket_(std::move(socket)) {}

  absl::StatusOr<Packet> Ask(std::string_view request, std::span<const UniqueFd> descriptors = {});

  UniqueFd socket_;
};

}  // namespace gpumemd::server
