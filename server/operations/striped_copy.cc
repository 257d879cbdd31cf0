#include "server/operations/striped_copy.h"

#include "server/operations/copies.h"
#include "server/transfer/copy_and_memset.h"

namespace gpumemd::server {

absl::StatusOr<StripedCopy> StripedCopy::Begin(Caller& caller, Direction direction,
                                               const Extent& extent, std::string_view stream,
                                               View pinned) {
  ASSIGN_OR_RETURN(const View whole, caller.Find<View>(extent.handle));
  ASSIGN_OR_RETURN(View range, direction == Direction::kUpload
                                   ? whole.WritableSlice(extent.offset, extent.size, "upload")
                                   : whole.Slice(extent.offset, extent.size, "download"));
  if (range.size() == 0) return Error(Reason::kInvalidArgument, "the transfer is empty");
  ASSIGN_OR_RETURN(UserStream found, caller.FindStream(stream));
  return StripedCopy(caller, direction, std::move(range), std::move(pinned),
                     std::move(found.timeline));
}

absl::Status StripedCopy::Submit(std::uint64_t offset, std::uint64_t size,
                                 std::uint64_t pinned_offset) {
  if (size == 0 || size > unsubmitted_bytes_) {
    return Error(Reason::kInvalidArgument, "a stripe has {} bytes, and the transfer lacks {}", size,
                 unsubmitted_bytes_);
  }
  ASSIGN_OR_RETURN(const View part, range_.Slice(offset, size, "a stripe"));
  ASSIGN_OR_RETURN(const View staged,
                   is_upload_ ? pinned_.Slice(pinned_offset, size, "copy source")
                              : pinned_.WritableSlice(pinned_offset, size, "copy destination"));
  if (is_upload_ && !writer_ && size < range_.size()) {
    ASSIGN_OR_RETURN(writer_, range_.storage()->OpenWriter(range_.range()));
  }
  const View& to = is_upload_ ? part : staged;
  const View& from = is_upload_ ? staged : part;
  Device& device = CopyDevice(to, from);
  ASSIGN_OR_RETURN(Fence fence, to.storage()->SubmitWrite(to.range(), [&] {
    Operation operation = CopyOperation(to, from, device, caller_.engine().staging());
    operation.urgency = Urgency::kAwaited;
    return timeline_->Submit(device, std::move(operation));
  }));
  unsubmitted_bytes_ -= size;
  unfinished_.push_back({std::move(fence), size});
  return absl::OkStatus();
}

absl::StatusOr<bool> StripedCopy::FinishOldest(absl::FunctionRef<bool()> stop_waiting) {
  const Stripe& oldest = unfinished_.front();
  // To poll for a copy by a CPU would take the time from that CPU.
  if (expects_more() && !range_.device().is_cpu()) {
    bool finished = false;
    RETURN_IF_ERROR(PollUntil(caller_.interrupt(), [&] {
      finished = oldest.fence->Poll();
      return finished || stop_waiting();
    }));
    if (!finished) return false;
  }
  RETURN_IF_ERROR(Await(oldest.fence, caller_.interrupt()));
  RETURN_IF_ERROR(timeline_->failure());
  caller_.Count(is_upload_ ? KindOfCopy(range_, pinned_) : KindOfCopy(pinned_, range_),
                oldest.size);
  unfinished_.erase(unfinished_.begin());
  if (!expects_more() && unfinished_.empty()) writer_ = nullptr;
  return true;
}

}  // namespace gpumemd::server
