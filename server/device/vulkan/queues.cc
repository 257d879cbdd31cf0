#include "server/device/vulkan/queues.h"

#include <algorithm>

#include "common/base/spinner.h"
#include "common/status.h"

namespace gpumemd::server::vulkan {

Queues::Queues(std::shared_ptr<Context> context, std::shared_ptr<const Pipelines> pipelines)
    : context_(std::move(context)),
      pipelines_(std::move(pipelines)),
      queues_(context_->gpu().queue_count) {
  for (std::uint32_t i = 0; i < queues_.size(); ++i) {
    context_->vk().GetDeviceQueue(context_->device(), context_->gpu().queue_family, i,
                                  &queues_[i].handle);
  }
}

Queues::~Queues() {
  for (const Queue& queue : queues_) context_->vk().QueueWaitIdle(queue.handle);
}

absl::StatusOr<std::unique_ptr<Commands>> Queues::Begin() {
  const Instance& vk = context_->vk();
  std::unique_ptr<Commands> commands;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    commands = std::move(idle_.back());
    idle_.pop_back();
  }
  if (commands) {
    RETURN_IF_ERROR(context_->Check(vk.ResetFences(context_->device(), 1, &commands->fence.get()),
                                    "resetting a fence"));
    RETURN_IF_ERROR(context_->Check(
        vk.ResetCommandPool(context_->device(), commands->pool.get(), 0), "resetting commands"));
  } else {
    ASSIGN_OR_RETURN(commands, Create());
  }
  const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                      .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  RETURN_IF_ERROR(
      context_->Check(vk.BeginCommandBuffer(commands->buffer, &info), "recording commands"));
  return commands;
}

absl::StatusOr<Queues::Point> Queues::Submit(std::unique_ptr<Commands> commands, Point after) {
  const Instance& vk = context_->vk();
  RETURN_IF_ERROR(context_->Check(vk.EndCommandBuffer(commands->buffer), "recording commands"));
  ASSIGN_OR_RETURN(const bool is_free, Finished(after));
  const std::size_t index = is_free ? LeastBusy() : after.queue;
  Queue& queue = queues_[index];
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .commandBufferCount = 1,
                          .pCommandBuffers = &commands->buffer};
  const auto lock = LockBriefly(queue.mutex);
  const absl::Status status = context_->Check(
      vk.QueueSubmit(queue.handle, 1, &info, commands->fence.get()), "submitting work");
  // A lost device may have begun the work all the same.
  if (ReasonOf(status) == Reason::kDeviceLost) vk.QueueWaitIdle(queue.handle);
  RETURN_IF_ERROR(status);
  queue.running.push_back(std::move(commands));
  return Point{index, ++queue.submitted};
}

absl::StatusOr<bool> Queues::Finished(Point point) {
  if (KnownFinished(point)) return true;
  Queue& queue = queues_[point.queue];
  const auto lock = LockBriefly(queue.mutex);
  while (queue.finished < point.number) {
    const VkResult result =
        context_->vk().GetFenceStatus(context_->device(), queue.running.front()->fence.get());
    const absl::Status status =
        context_->Check(result == VK_NOT_READY ? VK_SUCCESS : result, "queued work");
    if (!status.ok()) context_->vk().QueueWaitIdle(queue.handle);
    RETURN_IF_ERROR(status);
    if (result == VK_NOT_READY) return false;
    Recycle(std::move(queue.running.front()));
    queue.running.pop_front();
    ++queue.finished;
  }
  return true;
}

absl::StatusOr<std::unique_ptr<Commands>> Queues::Create() const {
  auto commands = std::make_unique<Commands>(context_);
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .flags = VK_COMMAND_POOL_CREATE_TRANSIENT_BIT,
                                     .queueFamilyIndex = context_->gpu().queue_family};
  RETURN_IF_ERROR(commands->pool.Create(&Instance::CreateCommandPool, pool, "creating commands"));
  const VkFenceCreateInfo fence{.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  RETURN_IF_ERROR(commands->fence.Create(&Instance::CreateFence, fence, "creating a fence"));
  const VkCommandBufferAllocateInfo buffer{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                           .commandPool = commands->pool.get(),
                                           .commandBufferCount = 1};
  RETURN_IF_ERROR(context_->Check(
      context_->vk().AllocateCommandBuffers(context_->device(), &buffer, &commands->buffer),
      "creating commands"));
  return commands;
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
