// Uploads and downloads that pass through memory which the client shares with a local daemon.

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "client/core/session.h"
#include "common/base/bytes.h"
#include "gpumemd/core.h"

namespace gpumemd::core {

// Transfers up to this size can travel inside one unary call, which fits a Unix socket's buffer.
inline constexpr std::uint64_t kInlineBytes = GPUMEMD_INLINE_BYTES;

// Produces part of an upload, so that the whole is never in memory. Called from several threads at
// once, with offsets that are multiples of 256.
using Reader = std::function<Status(std::uint64_t offset, MutableBytes out)>;

// Receives the number of bytes done so far, every kPollInterval, on the thread that started the
// transfer. Returning an error ends the transfer with that error.
using Monitor = std::function<Status(std::uint64_t done_bytes)>;

// An offset in one of the lease's pinned buffers.
struct PinnedLocation {
  std::string handle;
  std::uint64_t offset = 0;
};

struct Transfer {
  bool is_upload = false;
  // This process's end. An upload only reads the memory.
  std::variant<std::byte*, Reader, PinnedLocation> local;
  // The daemon's end, which must lie within the buffer. An empty stream means the default ones.
  std::string_view handle;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::string_view stream;
  Monitor monitor;
};

// Moves the bytes through a ring, and returns true when they have arrived. Returns false if the
// transfer should go over gRPC instead: then it has had no effect, or its lease has ended.
StatusOr<bool> TransferLocally(Session& session, const Transfer& transfer);

// Why TransferLocally would now decline a large transfer, if it would. Finding out allocates a
// little staging.
std::optional<std::string> WhyNoLocalTransfers(Session& session);

}  // namespace gpumemd::core
