#include "server/device/vulkan/segment.h"

#include <fcntl.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "common/status.h"
#include "server/device/block.h"

namespace gpumemd::server::vulkan {
namespace {

constexpr auto kDescriptorHandle = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;
constexpr auto kHostHandle = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

VkExternalMemoryHandleTypeFlags ExportedAs(const Context& context) {
  return context.gpu().info.vmm_export ? kDescriptorHandle : 0;
}

// The `allowed` types that have all of the properties, in order. Drivers list the plainest first.
std::vector<std::uint32_t> TypesWith(const VkPhysicalDeviceMemoryProperties& memory,
                                     std::uint32_t allowed, VkMemoryPropertyFlags properties) {
  std::vector<std::uint32_t> types;
  for (std::uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
    const bool has_them = (memory.memoryTypes[type].propertyFlags & properties) == properties;
    if (((allowed >> type) & 1) != 0 && has_them) types.push_back(type);
  }
  return types;
}

// Intel's driver also allows types of the GPU's own heap, and would charge that. None is cached.
absl::StatusOr<std::uint32_t> TypeForHost(const VkPhysicalDeviceMemoryProperties& memory,
                                          std::uint32_t allowed) {
  constexpr VkMemoryPropertyFlags kCoherent = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  for (const auto properties : {kCoherent | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, kCoherent}) {
    if (const auto types = TypesWith(memory, allowed, properties); !types.empty()) return types[0];
  }
  return Error(Reason::kUnsupported, "the driver has no coherent type for host memory");
}

absl::StatusOr<UniqueFd> Duplicate(const UniqueFd& descriptor) {
  UniqueFd copy = DuplicateFd(descriptor.get());
  if (!copy) return SystemError("sharing GPU memory");
  return copy;
}

}  // namespace

absl::StatusOr<std::uint32_t> Segment::ChooseMemoryType(const std::shared_ptr<Context>& context) {
  ASSIGN_OR_RETURN(const std::uint32_t allowed,
                   Segment(context).CreateBuffer(kBlockBytes, ExportedAs(*context)));
  const VkPhysicalDeviceMemoryProperties& memory = context->gpu().memory;
  const auto types = TypesWith(memory, allowed, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
  if (types.empty()) return Error(Reason::kUnsupported, "the driver has no memory for buffers");
  return *std::ranges::max_element(types, {}, [&memory](std::uint32_t type) {
    return memory.memoryHeaps[memory.memoryTypes[type].heapIndex].size;
  });
}

absl::StatusOr<Segment> Segment::Allocate(const std::shared_ptr<Context>& context,
                                          std::uint32_t memory_type, std::uint64_t size) {
  const VkExportMemoryAllocateInfo exportable{
      .sType = VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO, .handleTypes = ExportedAs(*context)};
  Segment segment(context);
  RETURN_IF_ERROR(segment.CreateBuffer(size, exportable.handleTypes));
  RETURN_IF_ERROR(segment.AllocateDedicated(memory_type, size, &exportable));
  RETURN_IF_ERROR(segment.Bind());
  return segment;
}

absl::StatusOr<Segment> Segment::Import(const std::shared_ptr<Context>& context,
                                        std::uint32_t memory_type, std::uint64_t size,
                                        UniqueFd descriptor) {
  Segment segment(context);
  ASSIGN_OR_RETURN(segment.imported_, Duplicate(descriptor));
  RETURN_IF_ERROR(segment.CreateBuffer(size, kDescriptorHandle));
  const VkImportMemoryFdInfoKHR origin{.sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR,
                                       .handleType = kDescriptorHandle,
                                       .fd = descriptor.get()};
  const absl::Status imported = segment.AllocateDedicated(memory_type, size, &origin);
  if (segment.memory_.get() != VK_NULL_HANDLE)
    std::ignore = descriptor.release();  // The driver has it.
  RETURN_IF_ERROR(imported);
  RETURN_IF_ERROR(segment.Bind());
  return segment;
}

absl::StatusOr<Segment> Segment::Pin(const std::shared_ptr<Context>& context, MutableBytes host) {
  VkMemoryHostPointerPropertiesEXT pointer{
      .sType = VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  RETURN_IF_ERROR(context->Check(context->vk().GetMemoryHostPointerPropertiesEXT(
                                     context->device(), kHostHandle, host.data(), &pointer),
                                 "examining host memory"));
  Segment segment(context);
  ASSIGN_OR_RETURN(const std::uint32_t allowed, segment.CreateBuffer(host.size(), kHostHandle));
  ASSIGN_OR_RETURN(const std::uint32_t memory_type,
                   TypeForHost(context->gpu().memory, allowed & pointer.memoryTypeBits));
  const VkImportMemoryHostPointerInfoEXT origin{
      .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
      .handleType = kHostHandle,
      .pHostPointer = host.data()};
  RETURN_IF_ERROR(segment.AllocateMemory(memory_type, host.size(), &origin));
  RETURN_IF_ERROR(segment.Bind());
  return segment;
}

absl::StatusOr<UniqueFd> Segment::Export() const {
  if (imported_) return Duplicate(imported_);
  const VkMemoryGetFdInfoKHR info{.sType = VK_STRUCTURE_TYPE_MEMORY_GET_FD_INFO_KHR,
                                  .memory = memory_.get(),
                                  .handleType = kDescriptorHandle};
  int made = -1;
  const VkResult result = context_->vk().GetMemoryFdKHR(context_->device(), &info, &made);
  UniqueFd descriptor(result == VK_SUCCESS ? made : -1);
  RETURN_IF_ERROR(context_->Check(result, "exporting GPU memory"));
  // Not every driver sets this, nor notices that it has run out of descriptors.
  if (::fcntl(descriptor.get(), F_SETFD, FD_CLOEXEC) != 0) {
    return SystemError("exporting GPU memory", EMFILE);
  }
  return descriptor;
}

absl::StatusOr<std::uint32_t> Segment::CreateBuffer(std::uint64_t size,
                                                    VkExternalMemoryHandleTypeFlags handle_types) {
  const VkExternalMemoryBufferCreateInfo external{
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = handle_types};
  const VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                .pNext = &external,
                                .size = size,
                                .usage = kBufferUsage};
  RETURN_IF_ERROR(buffer_.Create(&Instance::CreateBuffer, info, "creating a buffer"));
  VkMemoryRequirements needs{};
  context_->vk().GetBufferMemoryRequirements(context_->device(), buffer(), &needs);
  if (needs.size > size) {
    return Error(Reason::kUnsupported, "the driver needs {} bytes for a buffer of {}", needs.size,
                 size);
  }
  return needs.memoryTypeBits;
}

absl::Status Segment::AllocateMemory(std::uint32_t memory_type, std::uint64_t size,
                                     const void* origin) {
  const VkMemoryAllocateInfo info{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                  .pNext = origin,
                                  .allocationSize = size,
                                  .memoryTypeIndex = memory_type};
  return memory_.Create(&Instance::AllocateMemory, info, "vkAllocateMemory");
}

absl::Status Segment::AllocateDedicated(std::uint32_t memory_type, std::uint64_t size,
                                        const void* origin) {
  const VkMemoryDedicatedAllocateInfo dedicated{
      .sType = VK_STRUCTURE_TYPE_MEMORY_DEDICATED_ALLOCATE_INFO,
      .pNext = origin,
      .buffer = buffer()};
  return AllocateMemory(memory_type, size, &dedicated);
}

absl::Status Segment::Bind() {
  return context_->Check(
      context_->vk().BindBufferMemory(context_->device(), buffer(), memory_.get(), 0),
      "binding a buffer");
}

}  // namespace gpumemd::server::vulkan
