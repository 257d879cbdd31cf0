#include "server/transfer/lane.h"

#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<std::unique_ptr<Lane>> Lane::Open(Device& device) {
  ASSIGN_OR_RETURN(auto stream, device.CreateStream());
  return std::make_unique<Lane>(std::move(stream));
}

absl::Status Lane::Send(StagingPool::Slot& from, std::byte* to, std::uint64_t size) {
  RETURN_IF_ERROR(stream_->Copy(to, from.data, size));
  return Mark(from);
}

absl::Status Lane::Fetch(const std::byte* from, StagingPool::Slot& to, std::uint64_t size) {
  RETURN_IF_ERROR(stream_->Copy(to.data, from, size));
  return Mark(to);
}

absl::Status Lane::Mark(StagingPool::Slot& slot) {
  ASSIGN_OR_RETURN(last_, stream_->Record());
  slot.in_use_until = last_;
  return absl::OkStatus();
}

absl::Status Lane::Drain() {
  const std::shared_ptr<Event> last = std::move(last_);
  return last ? Await(*last) : absl::OkStatus();
}

}  // namespace gpumemd::server
