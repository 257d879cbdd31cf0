#include "server/transfer/staging_pipeline.h"

#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<std::unique_ptr<StagingPipeline>> StagingPipeline::Open(Device& device) {
  ASSIGN_OR_RETURN(auto stream, device.CreateStream());
  return std::make_unique<StagingPipeline>(std::move(stream));
}

absl::Status StagingPipeline::Send(StagingPool::Slot& from, std::byte* to, std::uint64_t size) {
  RETURN_IF_ERROR(stream_->Upload(to, from.data, size));
  return Mark(from);
}

absl::Status StagingPipeline::Fetch(const std::byte* from, StagingPool::Slot& to,
                                    std::uint64_t size) {
  RETURN_IF_ERROR(stream_->Copy(to.data, from, size));
  return Mark(to);
}

absl::Status StagingPipeline::Mark(StagingPool::Slot& slot) {
  ASSIGN_OR_RETURN(last_, stream_->Record());
  slot.in_use_until = last_;
  return absl::OkStatus();
}

absl::Status StagingPipeline::Drain() {
  const std::shared_ptr<Event> last = std::move(last_);
  return last ? Await(*last) : absl::OkStatus();
}

}  // namespace gpumemd::server
