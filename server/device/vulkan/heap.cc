#include "server/device/vulkan/heap.h"

#include <algorithm>

#include "server/device/cpu/host_memory_limiter.h"

namespace gpumemd::server::vulkan {

Heap::Heap(std::shared_ptr<Context> context, std::uint32_t memory_type,
           std::uint64_t software_bytes)
    : context_(std::move(context)),
      memory_type_(memory_type),
      index_(context_->gpu().memory.memoryTypes[memory_type].heapIndex),
      total_bytes_(context_->gpu().is_software()
                       ? software_bytes
                       : context_->gpu().memory.memoryHeaps[index_].size) {}

std::uint64_t Heap::FreeBytes() const {
  const PhysicalDevice& gpu = context_->gpu();
  const auto rest = [](std::uint64_t all, std::uint64_t used) { return all - std::min(all, used); };
  const std::uint64_t unused = rest(total_bytes_, used_bytes_);
  if (gpu.is_software()) return std::min(unused, HostMemoryLimiter().AvailableBytes());
  if (!gpu.extensions.contains(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME)) return unused;

  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  VkPhysicalDeviceMemoryProperties2 heaps{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = &budget};
  context_->vk().GetPhysicalDeviceMemoryProperties2(gpu.handle, &heaps);
  return std::min(unused, rest(budget.heapBudget[index_], budget.heapUsage[index_]));
}

}  // namespace gpumemd::server::vulkan
