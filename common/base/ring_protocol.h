// What a client and the daemon say to each other in a ring.
//
// The request "ring 1" on the descriptor socket (see ExportResponse in memory.proto) makes that
// connection a ring of one lease. A ring carries one call at a time, and its reply comes when
// gRPC's would. So calls are ordered by the same rule whichever way they go, and a client has as
// many rings as it has calls in flight.
//
// Each call begins with its values for the metadata `gpumemd-sequence` and `authorization`, of
// which an empty one is absent. To give a call up, the client closes the connection. The daemon
// closes it only when the lease can make no more calls, for which gRPC then gives the reason, or
// when a later sequence says that its call was given up.

#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "common/base/bytes.h"

namespace gpumemd::ring {

inline constexpr std::string_view kOpenRequest = "ring 1";
// A packet on the socket that only wakes its reader.
inline constexpr std::string_view kDoorbell = "!";

// How many messages of one side may be unread.
inline constexpr std::uint32_t kSlots = 64;
inline constexpr std::size_t kMaxBodyBytes = 32 * kKiB;
inline constexpr std::uint64_t kMaxStagingBytes = 128 * kMiB;

// Each with the fields of its body.
enum class Kind : std::uint8_t {
  // Sequence, authorization, method, request: one of kMethods, with its request as gRPC encodes it.
  // The answer is any number of kPart, each of which the client follows with kNext, and kReply.
  kCall = 1,
  kNext = 2,
  // Sequence, authorization, size: replaces the ring's pinned staging by so many bytes, or by none.
  // The answer comes on the socket: "ok", with a descriptor unless the size is 0, or an error.
  kStage = 3,
  // Sequence, authorization, handle, offset, size, stream, pinned: copies that range from or to the
  // buffer with the handle `pinned`, or the ring's staging if that is empty. It goes on with
  // kStripe, and ends when the stripes' sizes add up to its own.
  kUpload = 4,
  kDownload = 5,
  // Offset in the transfer, size, offset in the pinned memory. Each gets an empty kReply when its
  // bytes have arrived, in the order in which they were sent.
  kStripe = 6,

  // Bytes: a part of an encoded response, and its last part.
  kPart = 7,
  kReply = 8,
  // Reason, message: ends the call, in place of any kReply.
  kError = 9,
};

// The unary calls that a ring carries: Batch, and what a batch can have.
inline constexpr auto kMethods = std::to_array<std::string_view>(
    {"Memset",          "Copy",         "Allocate",      "Release",
     "Batch",           "Synchronize",  "RecordEvent",   "WaitEvent",
     "QueryEvent",      "DropEvent",    "RunCopyPlan",   "Retain",
     "Describe",        "CreateStream", "DestroyStream", "CreateCopyPlan",
     "DestroyCopyPlan", "DropClaim",    "BeginWrite",    "EndWrite",
     "Abandon"});

constexpr bool Carries(std::string_view method) {
  return std::ranges::find(kMethods, method) != kMethods.end();
}

}  // namespace gpumemd::ring
