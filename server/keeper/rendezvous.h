// How a daemon and the keeper that it started, or that an earlier one on its socket did, find and
// trust each other.
//
// Such a keeper listens on an abstract socket, which is in no folder that a client could mount. Its
// name is a prefix that follows from the daemon's socket, and then a random number, so that nobody
// can take it beforehand. Both ends must have one user and one mount namespace, and the daemon must
// show its listening socket.

#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/descriptor_socket.h"

namespace gpumemd::keeper {

// Makes gpumemd-keeper such a keeper. Its standard input is then a connection to its first daemon.
inline constexpr const char* kPrivateFlag = "private";

class Rendezvous {
 public:
  // `listener` is the daemon's socket, Unix or TCP.
  static absl::StatusOr<Rendezvous> Of(int listener);

  // For the keeper.
  absl::StatusOr<UniqueFd> Listen() const;
  absl::Status ExpectDaemon(const Packet& hello) const;
  // Whether the socket's folder has gone, so that no daemon can come.
  bool FolderIsGone() const;

  // For the daemon: the descriptors of its hello.
  static absl::StatusOr<std::vector<UniqueFd>> Credentials(int listener);
  // A non-blocking connection to the keeper. Fails with Reason::kUnreachable if none runs.
  absl::StatusOr<UniqueFd> Connect() const;

 private:
  Rendezvous() = default;

  std::string prefix_;
  // Empty for TCP. Holding the folder keeps another from getting its inode's number.
  std::string folder_path_;
  UniqueFd folder_;
};

}  // namespace gpumemd::keeper
