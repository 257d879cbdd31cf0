#include "server/transfer/staging_pipeline.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<std::unique_ptr<StagingPipeline>> StagingPipeline::Open(Device& device) {
  ASSIGN_OR_RETURN(auto stream, device.CreateStream());
  return std::make_unique<StagingPipeline>(std::move(stream));
}

absl::Status StagingPipeline::Send(StagingPool::Slot& from, BlockAddress to, std::uint64_t size) {
  RETURN_IF_ERROR(stream_->Copy(to, from.address, size));
  return Mark(from);
}

absl::Status StagingPipeline::Fetch(BlockAddress from, StagingPool::Slot& to, std::uint64_t size) {
  RETURN_IF_ERROR(stream_->Copy(to.address, from, size));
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

absl::Status CopyStaged(DeviceAddress to, DeviceAddress from, std::uint64_t size,
                        StagingPool& staging) {
  ASSIGN_OR_RETURN(const auto reader, StagingPipeline::Open(*from.device));
  ASSIGN_OR_RETURN(const auto writer, StagingPipeline::Open(*to.device));
  const auto copy = [&](std::uint64_t offset, std::uint64_t length) -> absl::Status {
    ASSIGN_OR_RETURN(const auto slot, staging.Take(Uninterrupted));
    RETURN_IF_ERROR(reader->Fetch(from.address + offset, *slot, length));
    RETURN_IF_ERROR(reader->Drain());
    return writer->Send(*slot, to.address + offset, length);
  };
  RETURN_IF_ERROR(InSteps(to.address, from.address, size, StagingPool::kSlotBytes, copy));
  return writer->Drain();
}

absl::Status InSteps(BlockAddress to, BlockAddress from, std::uint64_t size, std::uint64_t step,
                     absl::FunctionRef<absl::Status(std::uint64_t, std::uint64_t)> copy) {
  const bool backwards = to.block == from.block && to.offset > from.offset;
  for (std::uint64_t done = 0; done < size; done += step) {
    const std::uint64_t length = std::min(step, size - done);
    RETURN_IF_ERROR(copy(backwards ? size - done - length : done, length));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::server
