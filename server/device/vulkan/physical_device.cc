#include "server/device/vulkan/physical_device.h"

#include <vector>

#include "common/base/gpu_name.h"
#include "common/status.h"

namespace gpumemd::server::vulkan {
namespace {

std::set<std::string> ExtensionsOf(const Instance& vk, VkPhysicalDevice device) {
  std::uint32_t count = 0;
  vk.EnumerateDeviceExtensionProperties(device, nullptr, &count, nullptr);
  std::vector<VkExtensionProperties> extensions(count);
  vk.EnumerateDeviceExtensionProperties(device, nullptr, &count, extensions.data());
  std::set<std::string> names;
  for (const VkExtensionProperties& extension : extensions) names.insert(extension.extensionName);
  return names;
}

// A family without graphics works beside the display's, where there is one.
void ChooseQueueFamily(PhysicalDevice& gpu) {
  std::uint32_t count = 0;
  gpu.instance->GetPhysicalDeviceQueueFamilyProperties(gpu.handle, &count, nullptr);
  std::vector<VkQueueFamilyProperties> families(count);
  gpu.instance->GetPhysicalDeviceQueueFamilyProperties(gpu.handle, &count, families.data());
  for (std::uint32_t i = 0; i < count; ++i) {
    if ((families[i].queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) continue;
    gpu.queue_family = i;
    gpu.queue_count = families[i].queueCount;
    if ((families[i].queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0) return;
  }
}

bool CanExport(const PhysicalDevice& gpu) {
  if (!gpu.extensions.contains(VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME)) return false;
  const VkPhysicalDeviceExternalBufferInfo buffer{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_BUFFER_INFO,
      .usage = kBufferUsage,
      .handleType = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT};
  VkExternalBufferProperties answer{.sType = VK_STRUCTURE_TYPE_EXTERNAL_BUFFER_PROPERTIES};
  gpu.instance->GetPhysicalDeviceExternalBufferProperties(gpu.handle, &buffer, &answer);
  constexpr VkExternalMemoryFeatureFlags kBothWays =
      VK_EXTERNAL_MEMORY_FEATURE_EXPORTABLE_BIT | VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT;
  return (answer.externalMemoryProperties.externalMemoryFeatures & kBothWays) == kBothWays;
}

}  // namespace

PhysicalDevice::PhysicalDevice(std::shared_ptr<const Instance> owner, VkPhysicalDevice device)
    : instance(std::move(owner)), handle(device), extensions(ExtensionsOf(*instance, handle)) {
  VkPhysicalDeviceProperties2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  instance->GetPhysicalDeviceProperties2(handle, &all);
  properties = all.properties;
  info.name = properties.deviceName;
  if (properties.apiVersion < kApiVersion) return;

  VkPhysicalDeviceVulkan12Properties driver{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
  VkPhysicalDeviceVulkan11Properties identity{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, .pNext = &driver};
  all.pNext = &identity;
  instance->GetPhysicalDeviceProperties2(handle, &all);

  VkPhysicalDeviceVulkan12Features features12{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan11Features features11{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, .pNext = &features12};
  VkPhysicalDeviceFeatures2 features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2,
                                     .pNext = &features11};
  instance->GetPhysicalDeviceFeatures2(handle, &features);
  narrow_stores = features12.storageBuffer8BitAccess == VK_TRUE &&
                  features11.storageBuffer16BitAccess == VK_TRUE;

  VkPhysicalDeviceMemoryProperties2 heaps{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  instance->GetPhysicalDeviceMemoryProperties2(handle, &heaps);
  memory = heaps.memoryProperties;
  ChooseQueueFamily(*this);
  fences_report_loss = driver.driverID == VK_DRIVER_ID_NVIDIA_PROPRIETARY;

  info.uuid = "GPU-" + FormatUuid(std::as_bytes(std::span(identity.deviceUUID)));
  info.warp_size = identity.subgroupSize;
  info.threads_per_block = properties.limits.maxComputeWorkGroupInvocations;
  info.fp64 = features.features.shaderFloat64 == VK_TRUE;
  info.tensor_cores = extensions.contains("VK_KHR_cooperative_matrix");
  info.bf16 = extensions.contains("VK_KHR_shader_bfloat16");
  info.vmm_export = CanExport(*this);
  info.driver = fmt::format("{} {}", driver.driverName, driver.driverInfo);
  info.driver_uuid = FormatUuid(std::as_bytes(std::span(identity.driverUUID)));
}

absl::Status PhysicalDevice::ExpectUsable() const {
  const auto lacks = [this](std::string_view what) {
    return Error(Reason::kUnsupported, "the driver of {} lacks {}", info.name, what);
  };
  constexpr std::uint32_t kSharedBytes = 32 * 1024;
  if (properties.apiVersion < kApiVersion) return lacks("Vulkan 1.2");
  for (const char* extension : kNeededExtensions) {
    if (!extensions.contains(extension)) return lacks(extension);
  }
  if (!narrow_stores) return lacks("storageBuffer8BitAccess or storageBuffer16BitAccess");
  if (queue_count == 0) return lacks("a compute queue");
  if (properties.limits.maxComputeWorkGroupInvocations < 256 ||
      properties.limits.maxComputeWorkGroupSize[0] < 256 ||
      properties.limits.maxComputeSharedMemorySize < kSharedBytes) {
    return lacks("workgroups of 256 invocations with 32 KiB of shared memory");
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::server::vulkan
