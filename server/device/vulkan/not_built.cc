// Stands in for the Vulkan backend in a build without it.

#include "common/status.h"
#include "server/device/vulkan/vulkan_device.h"

namespace gpumemd::server {

absl::StatusOr<std::vector<VisibleGpu>> ListVulkanDevices(std::uint64_t /*software_bytes*/) {
  return Error(Reason::kUnsupported, "this gpumemd was built without Vulkan's headers or glslang");
}

}  // namespace gpumemd::server
