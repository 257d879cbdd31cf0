#pragma once

#include <memory>

#include "server/device/vulkan/context.h"
#include "server/device/vulkan/dispatch.h"
#include "server/device/vulkan/pipelines.h"

namespace gpumemd::server::vulkan {

// A command buffer, with a pool and a fence of its own so that any one thread can use it. Each
// command runs after all that came before it in its queue.
class Commands {
 public:
  static absl::StatusOr<std::unique_ptr<Commands>> Create(
      std::shared_ptr<Context> context, std::shared_ptr<const Pipelines> pipelines);

  // Forgets the earlier commands, which must have finished. `queue` is the index of the queue that
  // the new ones will be submitted to.
  absl::Status Begin(std::size_t queue);
  std::size_t queue() const { return queue_; }

  // The offset and size are multiples of 4.
  void Fill(VkBuffer to, VkDeviceSize offset, VkDeviceSize size, std::uint32_t pattern);
  void Copy(VkBuffer to, VkBuffer from, const VkBufferCopy& region);
  // `to` and `from` are the windows.
  void Run(const Dispatch& dispatch, const VkDescriptorBufferInfo& to,
           const VkDescriptorBufferInfo& from);
  // Makes all that the commands write visible to the host once the fence is signalled.
  void ShowToHost() { shows_to_host_ = true; }

  absl::Status End();
  absl::Status Submit(VkQueue queue);
  absl::StatusOr<bool> IsSignalled() const;

 private:
  Commands(std::shared_ptr<Context> context, std::shared_ptr<const Pipelines> pipelines)
      : context_(std::move(context)),
        vk_(context_->vk()),
        pipelines_(std::move(pipelines)),
        pool_(context_),
        fence_(context_) {}

  // Makes the queue's earlier work finish before these stages, and visible to these accesses.
  void Barrier(VkPipelineStageFlags stages, VkAccessFlags accesses);
  void AfterEarlierWork();

  const std::shared_ptr<Context> context_;
  const Instance& vk_;
  const std::shared_ptr<const Pipelines> pipelines_;
  Object<VkCommandPool, &Instance::DestroyCommandPool> pool_;
  Object<VkFence, &Instance::DestroyFence> fence_;
  VkCommandBuffer buffer_ = nullptr;
  std::size_t queue_ = 0;
  bool shows_to_host_ = false;
};

}  // namespace gpumemd::server::vulkan
