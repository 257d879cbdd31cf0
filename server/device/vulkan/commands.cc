#include "server/device/vulkan/commands.h"

#include <algorithm>
#include <array>

#include "common/status.h"

namespace gpumemd::server::vulkan {
namespace {

constexpr VkPipelineStageFlags kStages =
    VK_PIPELINE_STAGE_TRANSFER_BIT | VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkAccessFlags kWrites = VK_ACCESS_TRANSFER_WRITE_BIT | VK_ACCESS_SHADER_WRITE_BIT;
constexpr VkAccessFlags kReads = VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_SHADER_READ_BIT;

}  // namespace

absl::StatusOr<std::unique_ptr<Commands>> Commands::Create(
    std::shared_ptr<Context> context, std::shared_ptr<const Pipelines> pipelines) {
  std::unique_ptr<Commands> made(new Commands(std::move(context), std::move(pipelines)));
  Context& own = *made->context_;
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .flags = VK_COMMAND_POOL_CREATE_TRANSIENT_BIT,
                                     .queueFamilyIndex = own.gpu().queue_family};
  RETURN_IF_ERROR(made->pool_.Create(&Instance::CreateCommandPool, pool, "creating commands"));
  const VkFenceCreateInfo fence{.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
  RETURN_IF_ERROR(made->fence_.Create(&Instance::CreateFence, fence, "creating a fence"));
  const VkCommandBufferAllocateInfo buffer{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                           .commandPool = made->pool_.get(),
                                           .commandBufferCount = 1};
  RETURN_IF_ERROR(own.Check(own.vk().AllocateCommandBuffers(own.device(), &buffer, &made->buffer_),
                            "creating commands"));
  return made;
}

absl::Status Commands::Begin(std::size_t queue) {
  queue_ = queue;
  shows_to_host_ = false;
  RETURN_IF_ERROR(
      context_->Check(vk_.ResetFences(context_->device(), 1, &fence_.get()), "resetting a fence"));
  RETURN_IF_ERROR(context_->Check(vk_.ResetCommandPool(context_->device(), pool_.get(), 0),
                                  "resetting commands"));
  const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                      .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  return context_->Check(vk_.BeginCommandBuffer(buffer_, &info), "recording commands");
}

void Commands::Fill(VkBuffer to, VkDeviceSize offset, VkDeviceSize size, std::uint32_t pattern) {
  AfterEarlierWork();
  vk_.CmdFillBuffer(buffer_, to, offset, size, pattern);
}

void Commands::Copy(VkBuffer to, VkBuffer from, const VkBufferCopy& region) {
  AfterEarlierWork();
  vk_.CmdCopyBuffer(buffer_, from, to, 1, &region);
}

void Commands::Run(const Dispatch& dispatch, const VkDescriptorBufferInfo& to,
                   const VkDescriptorBufferInfo& from) {
  const VkDescriptorBufferInfo all_arguments = pipelines_->ArgumentsOf(queue_);
  if (dispatch.arguments.rank > Dispatch::kPushedAxes) {
    AfterEarlierWork();
    vk_.CmdUpdateBuffer(buffer_, all_arguments.buffer, all_arguments.offset, all_arguments.range,
                        &dispatch.arguments);
  }
  AfterEarlierWork();
  vk_.CmdBindPipeline(buffer_, VK_PIPELINE_BIND_POINT_COMPUTE, pipelines_->Find(dispatch.variant));
  const auto write = [](std::uint32_t binding, const VkDescriptorBufferInfo& range) {
    return VkWriteDescriptorSet{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                .dstBinding = binding,
                                .descriptorCount = 1,
                                .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                .pBufferInfo = &range};
  };
  const std::array writes = {write(0, to), write(1, from), write(2, all_arguments)};
  vk_.CmdPushDescriptorSetKHR(buffer_, VK_PIPELINE_BIND_POINT_COMPUTE, pipelines_->layout(), 0,
                              writes.size(), writes.data());
  vk_.CmdPushConstants(buffer_, pipelines_->layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0,
                       Dispatch::kPushedBytes, &dispatch.arguments);
  constexpr std::uint32_t kLongestRow = 65535;
  const std::uint32_t rows = (dispatch.workgroups + kLongestRow - 1) / kLongestRow;
  vk_.CmdDispatch(buffer_, (dispatch.workgroups + rows - 1) / rows, rows, 1);
}

absl::Status Commands::End() {
  if (shows_to_host_) {
    Barrier(VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT);
  }
  return context_->Check(vk_.EndCommandBuffer(buffer_), "recording commands");
}

absl::Status Commands::Submit(VkQueue queue) {
  const VkSubmitInfo info{
      .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &buffer_};
  return context_->Check(vk_.QueueSubmit(queue, 1, &info, fence_.get()), "submitting work");
}

absl::StatusOr<bool> Commands::IsSignalled() const {
  VkResult result = vk_.GetFenceStatus(context_->device(), fence_.get());
  // Only a wait has Mesa ask the kernel whether the GPU was reset.
  if (result == VK_SUCCESS)
    result = vk_.WaitForFences(context_->device(), 1, &fence_.get(), VK_TRUE, 0);
  RETURN_IF_ERROR(context_->Check(result == VK_NOT_READY ? VK_SUCCESS : result, "queued work"));
  return result == VK_SUCCESS;
}

void Commands::Barrier(VkPipelineStageFlags stages, VkAccessFlags accesses) {
  const VkMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                .srcAccessMask = kWrites,
                                .dstAccessMask = accesses};
  vk_.CmdPipelineBarrier(buffer_, kStages, stages, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

void Commands::AfterEarlierWork() { Barrier(kStages, kReads | kWrites); }

}  // namespace gpumemd::server::vulkan
