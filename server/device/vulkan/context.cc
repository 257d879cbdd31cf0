#include "server/device/vulkan/context.h"

#include <algorithm>
#include <vector>

#include "common/status.h"

namespace gpumemd::server::vulkan {

absl::StatusOr<std::shared_ptr<Context>> Context::Create(PhysicalDevice gpu,
                                                         std::shared_ptr<ErrorLatch> fault) {
  RETURN_IF_ERROR(gpu.ExpectUsable());
  constexpr std::uint32_t kMostQueues = 8;
  gpu.queue_count = std::min(gpu.queue_count, kMostQueues);
  const std::vector priorities(gpu.queue_count, 0.5F);
  const VkDeviceQueueCreateInfo queues{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                       .queueFamilyIndex = gpu.queue_family,
                                       .queueCount = gpu.queue_count,
                                       .pQueuePriorities = priorities.data()};
  std::vector extensions(kNeededExtensions.begin(), kNeededExtensions.end());
  if (gpu.info.vmm_export) extensions.push_back(VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME);
  VkPhysicalDeviceVulkan12Features features12{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
      .storageBuffer8BitAccess = VK_TRUE};
  const VkPhysicalDeviceVulkan11Features features11{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
      .pNext = &features12,
      .storageBuffer16BitAccess = VK_TRUE};
  const VkDeviceCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
      .pNext = &features11,
      .queueCreateInfoCount = 1,
      .pQueueCreateInfos = &queues,
      .enabledExtensionCount = static_cast<std::uint32_t>(extensions.size()),
      .ppEnabledExtensionNames = extensions.data()};
  VkDevice device = nullptr;
  RETURN_IF_ERROR(vulkan::Check(gpu.instance->CreateDevice(gpu.handle, &info, nullptr, &device),
                                "creating a logical device"));
  return std::shared_ptr<Context>(new Context(std::move(gpu), device, std::move(fault)));
}

absl::Status Context::Check(VkResult result, std::string_view action) {
  if (result == VK_ERROR_DEVICE_LOST) {
    fault_->Update(Annotate(vulkan::Check(result, action), gpu_.info.id + " is lost"));
    lost_ = true;
  }
  // A driver may go on reporting success, for work that it no longer does.
  return lost_ ? fault_->status() : vulkan::Check(result, action);
}

}  // namespace gpumemd::server::vulkan
