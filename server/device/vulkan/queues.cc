#include "server/device/vulkan/queues.h"

#include <algorithm>

#include "common/base/spinner.h"
#include "common/status.h"

namespace gpumemd::server::vulkan {

absl::StatusOr<std::shared_ptr<Queues>> Queues::Create(const std::shared_ptr<Context>& context,
                                                       std::uint32_t memory_type) {
  ASSIGN_OR_RETURN(auto pipelines, Pipelines::Create(context, memory_type));
  std::unique_ptr<Receipts> receipts;
  if (!context->gpu().fences_report_loss) {
    ASSIGN_OR_RETURN(receipts, Receipts::Create(context));
  }
  std::shared_ptr<Queues> queues(new Queues(context, std::move(pipelines), std::move(receipts)));
  const VkFenceCreateInfo fence{.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO,
                                .flags = VK_FENCE_CREATE_SIGNALED_BIT};
  RETURN_IF_ERROR(queues->signalled_.Create(&Instance::CreateFence, fence, "creating a fence"));
  return queues;
}

Queues::Queues(std::shared_ptr<Context> context, std::shared_ptr<const Pipelines> pipelines,
               std::unique_ptr<Receipts> receipts)
    : context_(std::move(context)),
      pipelines_(std::move(pipelines)),
      receipts_(std::move(receipts)),
      queues_(context_->gpu().queue_count),
      signalled_(context_) {
  for (std::uint32_t i = 0; i < queues_.size(); ++i) {
    context_->vk().GetDeviceQueue(context_->device(), context_->gpu().queue_family, i,
                                  &queues_[i].handle);
  }
}

Queues::~Queues() {
  for (const Queue& queue : queues_) context_->vk().QueueWaitIdle(queue.handle);
}

absl::StatusOr<std::unique_ptr<Commands>> Queues::Begin(Point after) {
  ASSIGN_OR_RETURN(const bool is_free, Finished(after));
  std::unique_ptr<Commands> commands;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    commands = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!commands) {
    ASSIGN_OR_RETURN(commands, Commands::Create(context_, pipelines_));
  }
  RETURN_IF_ERROR(commands->Begin(is_free ? LeastBusy() : after.queue));
  return commands;
}

absl::StatusOr<Queues::Point> Queues::Submit(std::unique_ptr<Commands> commands) {
  const std::uint32_t receipt = receipts_ ? receipts_->Append(*commands) : 0;
  RETURN_IF_ERROR(commands->End());
  const std::size_t index = commands->queue();
  Queue& queue = queues_[index];
  const auto lock = LockBriefly(queue.mutex);
  const absl::Status status = commands->Submit(queue.handle);
  // A lost device may have begun the work all the same.
  if (ReasonOf(status) == Reason::kDeviceLost) context_->vk().QueueWaitIdle(queue.handle);
  RETURN_IF_ERROR(status);
  queue.running.push_back({std::move(commands), receipt});
  return Point{index, ++queue.submitted};
}

absl::StatusOr<bool> Queues::Finished(Point point) {
  if (KnownFinished(point)) return true;
  Queue& queue = queues_[point.queue];
  // Many threads may be waiting. One asks the driver for all, and holds up no submission meanwhile.
  const std::unique_lock polling(queue.polling, std::try_to_lock);
  if (!polling) return false;
  while (queue.finished < point.number) {
    auto lock = LockBriefly(queue.mutex);
    Submission& oldest = queue.running.front();
    lock.unlock();
    absl::StatusOr<bool> has_run = HasRun(oldest);
    if (has_run.ok() && !*has_run) return false;
    if (has_run.ok()) Recycle(std::move(oldest.commands));
    lock = LockBriefly(queue.mutex);
    if (!has_run.ok()) {
      context_->vk().QueueWaitIdle(queue.handle);
      return has_run;
    }
    queue.running.pop_front();
    ++queue.finished;
  }
  return true;
}

absl::Status Queues::CheckDevice() const {
  return context_->Check(
      context_->vk().WaitForFences(context_->device(), 1, &signalled_.get(), VK_TRUE, 0),
      "asking the GPU");
}

absl::StatusOr<bool> Queues::HasRun(const Submission& submission) const {
  ASSIGN_OR_RETURN(const bool signalled, submission.commands->IsSignalled());
  if (!signalled || !receipts_ || receipts_->Has(submission.receipt)) return signalled;
  return context_->Check(VK_ERROR_DEVICE_LOST, "work ended without having run");
}

std::size_t Queues::LeastBusy() const {
  const auto backlog = [](const Queue& queue) {
    const std::uint64_t finished = queue.finished;
    return queue.submitted - finished;
  };
  return std::ranges::min_element(queues_, {}, backlog) - queues_.begin();
}

void Queues::Recycle(std::unique_ptr<Commands> commands) {
  constexpr std::size_t kMostIdle = 256;
  const std::lock_guard lock(mutex_);
  if (idle_.size() < kMostIdle) idle_.push_back(std::move(commands));
}

}  // namespace gpumemd::server::vulkan
