#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "server/operations/buffers.h"

namespace gpumemd::server {

// The core of an upload or download whose bytes pass through pinned memory that the client has
// mapped. The client names stripes as it gets them ready, and they finish in that order. Not
// thread-safe.
class StripedCopy {
 public:
  enum class Direction : std::uint8_t { kUpload, kDownload };

  static absl::StatusOr<StripedCopy> Begin(Caller& caller, Direction direction,
                                           const Extent& extent, std::string_view stream,
                                           View pinned);

  // Queues the copy of one stripe. `offset` is relative to the transfer's range.
  absl::Status Submit(std::uint64_t offset, std::uint64_t size, std::uint64_t pinned_offset);
  // Waits for the oldest unfinished stripe and returns true, or returns false as soon as
  // `stop_waiting` is true.
  absl::StatusOr<bool> FinishOldest(absl::FunctionRef<bool()> stop_waiting);

  // Whether stripes are yet to be submitted.
  bool expects_more() const { return unsubmitted_bytes_ > 0; }
  std::size_t unfinished() const { return unfinished_.size(); }

 private:
  struct Stripe {
    Fence fence;
    std::uint64_t size;
  };

  StripedCopy(Caller& caller, Direction direction, View range, View pinned,
              std::shared_ptr<Timeline> timeline)
      : caller_(caller),
        is_upload_(direction == Direction::kUpload),
        range_(std::move(range)),
        pinned_(std::move(pinned)),
        timeline_(std::move(timeline)),
        unsubmitted_bytes_(range_.size()) {}

  Caller& caller_;
  bool is_upload_;
  View range_;
  View pinned_;
  std::shared_ptr<Timeline> timeline_;
  std::uint64_t unsubmitted_bytes_;
  absl::InlinedVector<Stripe, 4> unfinished_;
  Storage::Writer writer_;  // Keeps a publish from falling between two stripes.
};

}  // namespace gpumemd::server
