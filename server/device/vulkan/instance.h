// Vulkan's loader, opened at run time so that one binary runs with and without it.

#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

// An extension's function may be called only on a device that was made with that extension.
#define GPUMEMD_VULKAN_FUNCTIONS(F)            \
  F(DestroyInstance)                           \
  F(EnumeratePhysicalDevices)                  \
  F(EnumerateDeviceExtensionProperties)        \
  F(GetPhysicalDeviceProperties2)              \
  F(GetPhysicalDeviceFeatures2)                \
  F(GetPhysicalDeviceMemoryProperties2)        \
  F(GetPhysicalDeviceQueueFamilyProperties)    \
  F(GetPhysicalDeviceExternalBufferProperties) \
  F(CreateDevice)                              \
  F(DestroyDevice)                             \
  F(CreateBuffer)                              \
  F(DestroyBuffer)                             \
  F(GetBufferMemoryRequirements)               \
  F(AllocateMemory)                            \
  F(FreeMemory)                                \
  F(BindBufferMemory)                          \
  F(GetMemoryFdKHR)                            \
  F(GetMemoryHostPointerPropertiesEXT)         \
  F(CreateShaderModule)                        \
  F(DestroyShaderModule)                       \
  F(CreateDescriptorSetLayout)                 \
  F(DestroyDescriptorSetLayout)                \
  F(CreatePipelineLayout)                      \
  F(DestroyPipelineLayout)                     \
  F(CreateComputePipelines)                    \
  F(DestroyPipeline)                           \
  F(GetDeviceQueue)                            \
  F(QueueSubmit)                               \
  F(QueueWaitIdle)                             \
  F(CreateFence)                               \
  F(DestroyFence)                              \
  F(ResetFences)                               \
  F(WaitForFences)                             \
  F(GetFenceStatus)                            \
  F(CreateCommandPool)                         \
  F(DestroyCommandPool)                        \
  F(ResetCommandPool)                          \
  F(AllocateCommandBuffers)                    \
  F(BeginCommandBuffer)                        \
  F(EndCommandBuffer)                          \
  F(CmdPipelineBarrier)                        \
  F(CmdCopyBuffer)                             \
  F(CmdUpdateBuffer)                           \
  F(CmdFillBuffer)                             \
  F(CmdBindPipeline)                           \
  F(CmdPushDescriptorSetKHR)                   \
  F(CmdPushConstants)                          \
  F(CmdDispatch)

namespace gpumemd::server::vulkan {

inline constexpr std::uint32_t kApiVersion = VK_API_VERSION_1_2;

// Turns a result into a status. `action` describes the call.
absl::Status Check(VkResult result, std::string_view action);

// An instance and its functions, named without "vk". Thread-safe.
class Instance {
 public:
  // The error is kUnsupported if there is no loader or no driver.
  static absl::StatusOr<std::shared_ptr<const Instance>> Create();
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance() { DestroyInstance(handle_, nullptr); }

  absl::StatusOr<std::vector<VkPhysicalDevice>> PhysicalDevices() const;

#define GPUMEMD_DECLARE(name) PFN_vk##name name = nullptr;
  GPUMEMD_VULKAN_FUNCTIONS(GPUMEMD_DECLARE)
#undef GPUMEMD_DECLARE

 private:
  Instance(VkInstance handle, PFN_vkGetInstanceProcAddr find);

  VkInstance handle_;
};

}  // namespace gpumemd::server::vulkan
