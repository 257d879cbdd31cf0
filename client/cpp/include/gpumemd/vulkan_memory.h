#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "gpumemd/info.h"

namespace gpumemd {

// A buffer's memory, for this process to import into a VkDevice of its own, whose deviceUUID and
// driverUUID must be those of `device`. Keep this object, or a copy, until the imports have been
// freed: so long the daemon counts the buffer as mapped, even after its client has gone.
//
// This process's Vulkan queues are outside stream order. Call Client::Synchronize before they use
// what the daemon has written, and wait for them before the daemon uses what they have written.
struct VulkanMemory {
  // One VkDeviceMemory, of the device's vulkan_memory_type. Import it as dedicated to a buffer of
  // its size, whose usages are transfer source, transfer destination and storage buffer.
  struct Allocation {
    // An opaque file descriptor. Import a duplicate of it, as Vulkan takes over what it imports.
    int descriptor;
    // The allocationSize.
    std::uint64_t size;
    // The part of the allocation that the buffer occupies.
    std::uint64_t offset;
    std::uint64_t length;
  };

  DeviceInfo device;
  // In the order of the buffer's bytes. None has more than 1 GiB.
  std::vector<Allocation> allocations;
  // Keeps the descriptors open.
  std::shared_ptr<const void> owner;
};

}  // namespace gpumemd
