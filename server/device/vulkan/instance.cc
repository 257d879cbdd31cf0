#include "server/device/vulkan/instance.h"

#include <dlfcn.h>

#include <cstdlib>

#include "common/status.h"

namespace gpumemd::server::vulkan {

absl::Status Check(VkResult result, std::string_view action) {
#define GPUMEMD_CASE(name, reason) \
  case name:                       \
    return Error(Reason::reason, "{}: {}", action, #name)
  switch (result) {
    case VK_SUCCESS:
      return absl::OkStatus();
      GPUMEMD_CASE(VK_ERROR_DEVICE_LOST, kDeviceLost);
      GPUMEMD_CASE(VK_ERROR_OUT_OF_DEVICE_MEMORY, kOutOfMemory);
      GPUMEMD_CASE(VK_ERROR_OUT_OF_HOST_MEMORY, kOutOfMemory);
      GPUMEMD_CASE(VK_ERROR_TOO_MANY_OBJECTS, kLimitExceeded);
      GPUMEMD_CASE(VK_ERROR_INCOMPATIBLE_DRIVER, kUnsupported);
      GPUMEMD_CASE(VK_ERROR_INITIALIZATION_FAILED, kDeviceError);
      GPUMEMD_CASE(VK_ERROR_INVALID_EXTERNAL_HANDLE, kDeviceError);
    default:
      return Error(Reason::kDeviceError, "{}: VkResult {}", action, static_cast<int>(result));
  }
#undef GPUMEMD_CASE
}

absl::StatusOr<std::shared_ptr<const Instance>> Instance::Create() {
  // Turns off a layer of Mesa's that would connect to the display server, to see which GPU it uses.
  ::setenv("NODEVICE_SELECT", "1", /*replace=*/0);
  void* loader = ::dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      loader != nullptr ? ::dlsym(loader, "vkGetInstanceProcAddr") : nullptr);
  if (find == nullptr) {
    return Error(Reason::kUnsupported, "cannot load Vulkan's loader: {}", ::dlerror());
  }
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pApplicationName = "gpumemd",
                                      .apiVersion = kApiVersion};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                  .pApplicationInfo = &application};
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"));
  VkInstance handle = nullptr;
  const VkResult result = create(&info, nullptr, &handle);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) {
    return Error(Reason::kUnsupported, "Vulkan's loader finds no driver");
  }
  RETURN_IF_ERROR(Check(result, "vkCreateInstance"));
  return std::shared_ptr<const Instance>(new Instance(handle, find));
}

Instance::Instance(VkInstance handle, PFN_vkGetInstanceProcAddr find) : handle_(handle) {
#define GPUMEMD_FIND(name) name = reinterpret_cast<PFN_vk##name>(find(handle, "vk" #name));
  GPUMEMD_VULKAN_FUNCTIONS(GPUMEMD_FIND)
#undef GPUMEMD_FIND
}

absl::StatusOr<std::vector<VkPhysicalDevice>> Instance::PhysicalDevices() const {
  std::uint32_t count = 0;
  const VkResult counted = EnumeratePhysicalDevices(handle_, &count, nullptr);
  // The loader fails in this way if none of its drivers has a GPU.
  if (counted == VK_ERROR_INITIALIZATION_FAILED || (counted == VK_SUCCESS && count == 0)) {
    return Error(Reason::kUnsupported, "Vulkan's drivers show no GPU");
  }
  RETURN_IF_ERROR(Check(counted, "counting Vulkan's GPUs"));
  std::vector<VkPhysicalDevice> devices(count);
  RETURN_IF_ERROR(
      Check(EnumeratePhysicalDevices(handle_, &count, devices.data()), "listing Vulkan's GPUs"));
  devices.resize(count);
  return devices;
}

}  // namespace gpumemd::server::vulkan
