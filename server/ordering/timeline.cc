#include "server/ordering/timeline.h"

#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<Fence> Timeline::Submit(Device& device, Operation operation) {
  const std::lock_guard lock(mutex_);
  return SubmitLocked(device, std::move(operation));
}

absl::StatusOr<Fence> Timeline::Mark(Fence need) {
  const std::lock_guard lock(mutex_);
  return SubmitLocked(*last_device_, {.needs = {std::move(need)}});
}

absl::StatusOr<Fence> Timeline::SubmitLocked(Device& device, Operation operation) {
  // A plan's run needs a fence for each of its shards, and keeps as much again about them.
  constexpr std::uint64_t kOperationBytes = 512;
  constexpr std::uint64_t kNeedBytes = 96;
  operation.charge = Charge(budget_);
  RETURN_IF_ERROR(operation.charge.Add(kOperationBytes + (kNeedBytes * operation.needs.size())));

  std::shared_ptr<Queue>& queue = queues_[&device];
  if (!queue) {
    ASSIGN_OR_RETURN(auto stream, device.CreateStream());
    queue = std::make_shared<Queue>(std::move(stream), executor_, failure_);
  }
  operation.after = last_;
  ASSIGN_OR_RETURN(last_, queue->Submit(std::move(operation)));
  last_device_ = &device;
  return last_;
}

Fence Timeline::last() {
  const std::lock_guard lock(mutex_);
  return last_;
}

absl::Status Timeline::Wait(Interrupt interrupt) {
  if (const Fence fence = last()) RETURN_IF_ERROR(fence->Wait(interrupt));
  return failure();
}

absl::Status Timeline::Synchronize(Interrupt interrupt) {
  if (const Fence fence = last()) RETURN_IF_ERROR(fence->Wait(interrupt));
  return failure_->Take();
}

bool Timeline::Idle() {
  const Fence fence = last();
  return !fence || fence->Poll();
}

}  // namespace gpumemd::server
