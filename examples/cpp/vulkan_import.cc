// Imports a buffer of a daemon's Vulkan device into a Vulkan device of this process. There it
// copies the buffer's first half over its second, and then has the daemon download the result.
//
//   vulkan_import [BYTES [ADDRESS]]

#include <gpumemd/client.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <numeric>
#include <sstream>
#include <vector>

namespace {

constexpr auto kHandleType = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;

[[noreturn]] void Fail(const std::string& message) {
  std::cerr << "vulkan_import: " << message << '\n';
  std::exit(EXIT_FAILURE);
}

void Check(VkResult result) {
  if (result != VK_SUCCESS) Fail("VkResult " + std::to_string(result));
}

template <typename T>
T Take(const absl::StatusOr<T>& result) {
  if (!result.ok()) Fail(std::string(result.status().message()));
  return *result;
}

std::string UuidText(const std::uint8_t* bytes) {
  std::ostringstream text;
  for (int i = 0; i < 16; ++i) {
    if (i == 4 || i == 6 || i == 8 || i == 10) text << '-';
    text << std::hex << std::setw(2) << std::setfill('0') << int{bytes[i]};
  }
  return text.str();
}

// Memory can be shared only within one driver and one GPU.
VkPhysicalDevice FindGpu(VkInstance instance, const gpumemd::DeviceInfo& wanted) {
  std::uint32_t count = 0;
  Check(vkEnumeratePhysicalDevices(instance, &count, nullptr));
  std::vector<VkPhysicalDevice> gpus(count);
  Check(vkEnumeratePhysicalDevices(instance, &count, gpus.data()));
  for (VkPhysicalDevice gpu : gpus) {
    VkPhysicalDeviceIDProperties ids{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES};
    VkPhysicalDeviceProperties2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                    .pNext = &ids};
    vkGetPhysicalDeviceProperties2(gpu, &all);
    if (wanted.uuid.ends_with(UuidText(ids.deviceUUID)) &&
        wanted.driver_uuid == UuidText(ids.driverUUID)) {
      return gpu;
    }
  }
  Fail("this process does not see " + wanted.name + " with " + wanted.driver);
}

// With one queue of the first family.
VkDevice CreateDevice(VkPhysicalDevice gpu) {
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const char* extension = VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME;
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = 1,
                                .ppEnabledExtensionNames = &extension};
  VkDevice device = nullptr;
  Check(vkCreateDevice(gpu, &info, nullptr, &device));
  return device;
}

struct Imported {
  VkDeviceMemory memory;
  VkBuffer buffer;
};

Imported Import(VkDevice device, const gpumemd::VulkanMemory::Allocation& allocation,
                std::uint32_t memory_type) {
  // The allocation is dedicated to a buffer, and this one must be just like that.
  const VkExternalMemoryBufferCreateInfo external{
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = kHandleType};
  const VkBufferCreateInfo buffer{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                  .pNext = &external,
                                  .size = allocation.size,
                                  .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                           VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                           VK_BUFFER_USAGE_STORAGE_BUFFER_BIT};
  Imported imported{};
  Check(vkCreateBuffer(device, &buffer, nullptr, &imported.buffer));

  const VkMemoryDedicatedAllocateInfo dedicated{
      .sType = VK_STRUCTURE_TYPE_MEMORY_DEDICATED_ALLOCATE_INFO, .buffer = imported.buffer};
  const VkImportMemoryFdInfoKHR origin{.sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR,
                                       .pNext = &dedicated,
                                       .handleType = kHandleType,
                                       .fd = ::dup(allocation.descriptor)};
  const VkMemoryAllocateInfo memory{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                    .pNext = &origin,
                                    .allocationSize = allocation.size,
                                    .memoryTypeIndex = memory_type};
  Check(vkAllocateMemory(device, &memory, nullptr, &imported.memory));
  Check(vkBindBufferMemory(device, imported.buffer, imported.memory, 0));
  return imported;
}

// Takes the buffer over from the daemon, copies within it, hands it back, and waits.
void CopyWithin(VkDevice device, VkBuffer buffer, const VkBufferCopy& region) {
  const VkCommandPoolCreateInfo pool_info{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
  VkCommandPool pool = VK_NULL_HANDLE;
  Check(vkCreateCommandPool(device, &pool_info, nullptr, &pool));
  const VkCommandBufferAllocateInfo one{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                        .commandPool = pool,
                                        .commandBufferCount = 1};
  VkCommandBuffer commands = nullptr;
  Check(vkAllocateCommandBuffers(device, &one, &commands));
  const auto hand_over = [&](std::uint32_t from_family, std::uint32_t to_family) {
    const VkBufferMemoryBarrier barrier{
        .sType = VK_STRUCTURE_TYPE_BUFFER_MEMORY_BARRIER,
        .srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
        .dstAccessMask = VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT,
        .srcQueueFamilyIndex = from_family,
        .dstQueueFamilyIndex = to_family,
        .buffer = buffer,
        .size = VK_WHOLE_SIZE};
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_TRANSFER_BIT,
                         0, 0, nullptr, 1, &barrier, 0, nullptr);
  };
  const VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  Check(vkBeginCommandBuffer(commands, &begin));
  hand_over(VK_QUEUE_FAMILY_EXTERNAL, 0);
  vkCmdCopyBuffer(commands, buffer, buffer, 1, &region);
  hand_over(0, VK_QUEUE_FAMILY_EXTERNAL);
  Check(vkEndCommandBuffer(commands));

  VkQueue queue = nullptr;
  vkGetDeviceQueue(device, 0, 0, &queue);
  const VkSubmitInfo submit{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                            .commandBufferCount = 1,
                            .pCommandBuffers = &commands};
  Check(vkQueueSubmit(queue, 1, &submit, VK_NULL_HANDLE));
  Check(vkQueueWaitIdle(queue));
  vkDestroyCommandPool(device, pool, nullptr);
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::uint32_t> words(argc > 1 ? std::strtoull(argv[1], nullptr, 10) / 8 * 2 : 1024);
  std::iota(words.begin(), words.end(), 0);
  const gpumemd::Client client = Take(gpumemd::Client::Connect(argc > 2 ? argv[2] : ""));
  const gpumemd::Buffer buffer = Take(client.Upload(std::as_bytes(std::span(words)), {"vulkan"}));
  const gpumemd::VulkanMemory exported = Take(buffer.ExportToVulkan({.writable = true}));

  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .apiVersion = VK_API_VERSION_1_1};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                  .pApplicationInfo = &application};
  VkInstance instance = nullptr;
  Check(vkCreateInstance(&info, nullptr, &instance));
  VkDevice device = CreateDevice(FindGpu(instance, exported.device));

  // A buffer of more than 1 GiB lies in several allocations. Each of its parts is treated alike.
  auto* part = words.data();
  for (const gpumemd::VulkanMemory::Allocation& allocation : exported.allocations) {
    const Imported imported = Import(device, allocation, exported.device.vulkan_memory_type);
    const std::uint64_t half = allocation.length / 2;
    CopyWithin(device, imported.buffer, {allocation.offset, allocation.offset + half, half});
    vkDestroyBuffer(device, imported.buffer, nullptr);
    vkFreeMemory(device, imported.memory, nullptr);
    std::copy_n(part, half / 4, part + (half / 4));
    part += allocation.length / 4;
  }
  vkDestroyDevice(device, nullptr);
  vkDestroyInstance(instance, nullptr);

  if (!std::ranges::equal(Take(buffer.Download()), std::as_bytes(std::span(words)))) {
    Fail("the bytes differ");
  }
  std::cout << "The daemon reads what this process wrote to " << exported.device.id << ", in "
            << exported.allocations.size() << " allocation(s).\n";
}
