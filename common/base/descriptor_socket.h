// Packets of text and file descriptors, for the descriptor socket (see ExportResponse in
// memory.proto) and the keeper's.

#pragma once

#include <sys/types.h>

#include <chrono>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/base/unique_fd.h"

namespace gpumemd {

inline constexpr std::size_t kDescriptorsPerPacket = 128;

// The path of the descriptor socket that belongs to a gRPC socket.
inline std::string DescriptorSocketPath(const std::string& grpc_path) { return grpc_path + ".fd"; }

struct Packet {
  std::string text;
  std::vector<UniqueFd> descriptors;
};

Status SendPacket(int socket, std::string_view text, std::span<const UniqueFd> descriptors = {});
// Whether ReceivePacket would now return at once. A signal ends the wait early.
bool AwaitPacket(int socket, std::chrono::milliseconds timeout);
// Fails with kUnreachable when the peer has gone, and kTimeout after the socket's own timeout.
// `flags` are recvmsg's.
StatusOr<Packet> ReceivePacket(int socket, int flags = 0);

// Encodes an error as "error REASON MESSAGE".
std::string ErrorPacket(const Status& status);
// Decodes the error in a reply. A reply that starts with "ok" has none.
Status ErrorIn(const Packet& reply);

// The id of the process at a Unix socket's other end; 0 if this one cannot see it.
pid_t PeerProcess(int socket);

// Fails unless the process at the socket's other end runs as the same user. `peer` names it in the
// error.
Status ExpectOwnUser(int socket, std::string_view peer);

}  // namespace gpumemd
