// A libvulkan.so.1 in front of the real one, which makes lavapipe look and fail like hardware.
//
// $FAULTY_VULKAN_GPUS has a word for each of the real loader's devices. That becomes its name, and
// may contain:
//
//   discrete, integrated   its type; otherwise it stays a software renderer
//   nvidia                 its maker
//   amd                    it refuses to import host memory that has a file behind it
//   twin                   it has the UUID of the first device
//   upgraded               its driver has another UUID
//   old                    it has only Vulkan 1.1
//   budget                 it has VK_EXT_memory_budget, with 32 MiB for the whole process
//   VK_...                 it lacks that extension
//
// The test writes "FUNCTION SPARED TIMES RESULT" to the file $FAULTY_VULKAN. After SPARED more
// calls of that function, TIMES calls only return that VkResult. For vkQueueSubmit, VK_INCOMPLETE
// signals the fence and skips the work, as Linux does after it has reset a GPU.

#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {

constexpr VkDeviceSize kBudgetBytes = 32 << 20;

struct Gpu {
  bool Is(const char* trait) const { return name.find(trait) != std::string::npos; }

  std::string name;
  std::uint8_t number = 0;
};

std::mutex mutex;
// By physical device and by logical device. It is complete before a second thread calls.
std::map<void*, Gpu> gpus;
std::map<VkDeviceMemory, VkDeviceSize> device_memory;

// The real loader's function that `Replacement` stands in for.
template <auto Replacement>
decltype(Replacement) real = nullptr;

template <typename Link>
Link* Find(const void* chain, VkStructureType type) {
  auto* link = static_cast<VkBaseOutStructure*>(const_cast<void*>(chain));
  while (link != nullptr && link->sType != type) link = link->pNext;
  return reinterpret_cast<Link*>(link);
}

VkResult Fault(std::string_view function) {
  static const char* const kOrders = std::getenv("FAULTY_VULKAN");
  const std::lock_guard lock(mutex);
  std::string name;
  int spared = 0;
  int times = 0;
  int result = 0;
  std::ifstream(kOrders) >> name >> spared >> times >> result;
  if (name != function || times == 0) return VK_SUCCESS;
  const bool fails = spared == 0;
  --(fails ? times : spared);
  std::ofstream(kOrders) << name << ' ' << spared << ' ' << times << ' ' << result;
  return fails ? static_cast<VkResult>(result) : VK_SUCCESS;
}

bool HasFileBehind(const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::uintptr_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    if (address < end) return line.find('/') != std::string::npos;
  }
  return false;
}

VkResult EnumeratePhysicalDevices(VkInstance instance, std::uint32_t* count,
                                  VkPhysicalDevice* devices) {
  const VkResult result = real<EnumeratePhysicalDevices>(instance, count, devices);
  std::istringstream names(std::getenv("FAULTY_VULKAN_GPUS"));
  for (std::uint32_t i = 0; devices != nullptr && i < *count; ++i) {
    Gpu& gpu = gpus[devices[i]];
    names >> gpu.name;
    gpu.number = gpu.Is("twin") ? 0 : i;
  }
  return result;
}

VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice device, const char* layer,
                                            std::uint32_t* count, VkExtensionProperties* out) {
  const Gpu& gpu = gpus.at(device);
  std::uint32_t found = 1024;
  std::vector<VkExtensionProperties> all(found);
  real<EnumerateDeviceExtensionProperties>(device, layer, &found, all.data());
  all.resize(found);
  std::erase_if(all, [&gpu](const VkExtensionProperties& each) {
    return gpu.Is(each.extensionName) ||
           each.extensionName == std::string_view(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  });
  if (gpu.Is("budget")) all.push_back({VK_EXT_MEMORY_BUDGET_EXTENSION_NAME, 1});
  *count = all.size();
  if (out != nullptr) std::ranges::copy(all, out);
  return VK_SUCCESS;
}

void GetPhysicalDeviceProperties2(VkPhysicalDevice device, VkPhysicalDeviceProperties2* all) {
  real<GetPhysicalDeviceProperties2>(device, all);
  const Gpu& gpu = gpus.at(device);
  VkPhysicalDeviceProperties& properties = all->properties;
  properties.deviceName[gpu.name.copy(properties.deviceName, sizeof properties.deviceName - 1)] = 0;
  if (gpu.Is("discrete")) properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  if (gpu.Is("integrated")) properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  if (gpu.Is("nvidia")) properties.vendorID = 0x10de;
  if (gpu.Is("amd")) properties.vendorID = 0x1002;
  if (gpu.Is("old")) properties.apiVersion = VK_API_VERSION_1_1;
  if (auto* identity = Find<VkPhysicalDeviceVulkan11Properties>(
          all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES)) {
    identity->deviceUUID[VK_UUID_SIZE - 1] = gpu.number;
    if (gpu.Is("upgraded")) ++identity->driverUUID[0];
  }
}

void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice device,
                                        VkPhysicalDeviceMemoryProperties2* all) {
  auto* budget = Find<VkPhysicalDeviceMemoryBudgetPropertiesEXT>(
      all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT);
  if (budget == nullptr) return real<GetPhysicalDeviceMemoryProperties2>(device, all);
  const std::lock_guard lock(mutex);
  budget->heapBudget[0] = kBudgetBytes;
  budget->heapUsage[0] = 0;
  for (const auto& [memory, size] : device_memory) budget->heapUsage[0] += size;
}

VkResult CreateDevice(VkPhysicalDevice gpu, const VkDeviceCreateInfo* info,
                      const VkAllocationCallbacks* allocator, VkDevice* device) {
  if (const VkResult fault = Fault("vkCreateDevice")) return fault;
  const VkResult result = real<CreateDevice>(gpu, info, allocator, device);
  if (result == VK_SUCCESS) gpus[*device] = gpus.at(gpu);
  return result;
}

VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info,
                        const VkAllocationCallbacks* allocator, VkDeviceMemory* memory) {
  if (const VkResult fault = Fault("vkAllocateMemory")) return fault;
  const auto* host = Find<VkImportMemoryHostPointerInfoEXT>(
      info, VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT);
  if (host != nullptr && gpus.at(device).Is("amd") && HasFileBehind(host->pHostPointer)) {
    return VK_ERROR_INVALID_EXTERNAL_HANDLE;
  }
  const VkResult result = real<AllocateMemory>(device, info, allocator, memory);
  const std::lock_guard lock(mutex);
  if (result == VK_SUCCESS && host == nullptr) device_memory[*memory] = info->allocationSize;
  return result;
}

void FreeMemory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks* allocator) {
  const std::lock_guard lock(mutex);
  device_memory.erase(memory);
  real<FreeMemory>(device, memory, allocator);
}

VkResult QueueSubmit(VkQueue queue, std::uint32_t count, const VkSubmitInfo* work, VkFence fence) {
  const VkResult fault = Fault("vkQueueSubmit");
  if (fault < 0) return fault;
  return real<QueueSubmit>(queue, fault == VK_INCOMPLETE ? 0 : count, work, fence);
}

VkResult GetFenceStatus(VkDevice device, VkFence fence) {
  if (const VkResult fault = Fault("vkGetFenceStatus")) return fault;
  return real<GetFenceStatus>(device, fence);
}

VkResult WaitForFences(VkDevice device, std::uint32_t count, const VkFence* fences, VkBool32 all,
                       std::uint64_t timeout) {
  if (const VkResult fault = Fault("vkWaitForFences")) return fault;
  return real<WaitForFences>(device, count, fences, all, timeout);
}

}  // namespace

extern "C" PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* name) {
  static const auto kFind = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      ::dlsym(::dlopen(REAL_VULKAN_LOADER, RTLD_NOW | RTLD_LOCAL), "vkGetInstanceProcAddr"));
  const PFN_vkVoidFunction found = kFind(instance, name);
#define REPLACE(function)                                       \
  if (name == std::string_view("vk" #function)) {               \
    real<function> = reinterpret_cast<PFN_vk##function>(found); \
    return reinterpret_cast<PFN_vkVoidFunction>(function);      \
  }
  REPLACE(EnumeratePhysicalDevices)
  REPLACE(EnumerateDeviceExtensionProperties)
  REPLACE(GetPhysicalDeviceProperties2)
  REPLACE(GetPhysicalDeviceMemoryProperties2)
  REPLACE(CreateDevice)
  REPLACE(AllocateMemory)
  REPLACE(FreeMemory)
  REPLACE(QueueSubmit)
  REPLACE(GetFenceStatus)
  REPLACE(WaitForFences)
#undef REPLACE
  return found;
}
