// The Vulkan backend, behind an interface that shows no Vulkan types.

#pragma once

#include <vector>

#include "server/device/visible_gpu.h"

namespace gpumemd::server {

// Discrete GPUs first and software renderers last; at least one. Makes no logical device. A
// software renderer's memory is the host's, of which it may take `software_bytes`.
absl::StatusOr<std::vector<VisibleGpu>> ListVulkanDevices(std::uint64_t software_bytes);

}  // namespace gpumemd::server
