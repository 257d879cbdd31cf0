#pragma once

#include <atomic>
#include <string_view>

#include "common/size.h"
#include "common/status.h"
#include "gpumemd/info.h"

namespace gpumemd::server {

// The defaults. The first four and plan_shards are fixed; the others can be set for an engine.
inline constexpr Limits kLimits{
    .message_bytes = 4 * kMiB,
    .batch_operations = 16384,
    .batch_download_bytes = 1 * kMiB,
    .queued_operations = 1 << 18,
    .bundle_tensors = 1 << 20,
    .manifest_bytes = 512 * kMiB,
    .leases = 4096,
    .bundles = 1 << 16,
    .calls_in_flight = 4096,
    .handles = 1 << 22,
    .streams = 1024,
    .events = 1 << 20,
    .plans = 4096,
    .claims = 1024,
    .exports = 1 << 16,
    .plan_shards = 1024,
    .bookkeeping_bytes = 1 * kGiB,
};

// "the `owner` already has `limit` `things`, ...".
inline absl::Status LimitReached(std::string_view owner, std::uint64_t limit,
                                 std::string_view things) {
  return Error(Reason::kLimitExceeded, "the {} already has {} {}, which is the limit", owner, limit,
               things);
}

// Counts things of which there may be only so many at a time. Thread-safe.
class BoundedCounter {
 public:
  // Counts one more, unless there are `limit` already.
  bool Add(std::uint64_t limit) {
    std::uint64_t seen = count_;
    while (seen < limit && !count_.compare_exchange_weak(seen, seen + 1)) {
    }
    return seen < limit;
  }
  void Remove() { --count_; }
  std::uint64_t count() const { return count_; }

 private:
  std::atomic<std::uint64_t> count_ = 0;
};

}  // namespace gpumemd::server
