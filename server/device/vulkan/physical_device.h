#pragma once

#include <array>
#include <memory>
#include <set>
#include <string>

#include "gpumemd/info.h"
#include "server/device/vulkan/instance.h"

namespace gpumemd::server::vulkan {

// The extensions without which a GPU is left out: for pinned memory, and for the shaders.
inline constexpr std::array kNeededExtensions = {VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME,
                                                 VK_KHR_PUSH_DESCRIPTOR_EXTENSION_NAME};

// The usage of every buffer. Importers must give the same, so it never changes.
inline constexpr VkBufferUsageFlags kBufferUsage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                                   VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                                   VK_BUFFER_USAGE_STORAGE_BUFFER_BIT;

// What a driver says of a GPU before it is opened.
struct PhysicalDevice {
  PhysicalDevice(std::shared_ptr<const Instance> owner, VkPhysicalDevice device);

  // Says what it lacks, if it cannot serve.
  absl::Status ExpectUsable() const;
  bool is_software() const { return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU; }

  std::shared_ptr<const Instance> instance;
  VkPhysicalDevice handle;
  // Without its id, and all that depends on the choice of a memory type.
  DeviceInfo info;
  VkPhysicalDeviceProperties properties{};
  VkPhysicalDeviceMemoryProperties memory{};
  std::set<std::string> extensions;
  // Whether shaders can store 8 and 16 bits.
  bool narrow_stores = false;
  // Whether a fence fails if a reset of the GPU has cancelled its work.
  bool fences_report_loss = false;
  // The family that all work goes to, so that no buffer ever changes its owner.
  std::uint32_t queue_family = 0;
  std::uint32_t queue_count = 0;
};

}  // namespace gpumemd::server::vulkan
