// Packets of text and file descriptors. ExportResponse in memory.proto gives the protocol.

#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"

namespace gpumemd {

inline constexpr std::size_t kDescriptorsPerPacket = 128;

// The path of the descriptor socket that belongs to a gRPC socket.
inline std::string DescriptorSocketPath(const std::string& grpc_path) { return grpc_path + ".fd"; }

struct Packet {
  std::string text;
  std::vector<UniqueFd> descriptors;
};

absl::Status SendPacket(int socket, std::string_view text,
                        std::span<const UniqueFd> descriptors = {});
// Fails with kUnreachable when the peer has gone, and kTimeout after the socket's own timeout.
absl::StatusOr<Packet> ReceivePacket(int socket);

}  // namespace gpumemd
