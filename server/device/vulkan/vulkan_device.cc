#include "server/device/vulkan/vulkan_device.h"

#include <algorithm>

#include "common/status.h"
#include "server/device/cpu/host_block.h"
#include "server/device/vulkan/block.h"
#include "server/device/vulkan/stream.h"

namespace gpumemd::server::vulkan {
namespace {

class VulkanDevice final : public Device {
 public:
  VulkanDevice(DeviceInfo info, std::shared_ptr<Heap> heap, std::shared_ptr<Queues> queues)
      : info_(std::move(info)), heap_(std::move(heap)), queues_(std::move(queues)) {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::uint64_t> FreeBytes() override {
    RETURN_IF_ERROR(queues_->CheckDevice());
    return heap_->FreeBytes();
  }

  absl::StatusOr<std::unique_ptr<Block>> Allocate(std::uint64_t size,
                                                  const Filler& /*fill*/) override {
    return DeviceBlock::Create(heap_, size);
  }

  absl::StatusOr<std::unique_ptr<Block>> Import(UniqueFd descriptor, std::uint64_t size) override {
    if (!info_.vmm_export) {
      return Error(Reason::kUnsupported, "the driver cannot import memory into {}", info_.id);
    }
    return DeviceBlock::Import(heap_, descriptor, size);
  }

  absl::StatusOr<std::unique_ptr<Block>> Pin(std::unique_ptr<Block> block) override {
    auto pinned = std::make_unique<PinnedBlock>(std::move(block));
    if (CanPin(*pinned)) RETURN_IF_ERROR(pinned->SegmentsIn(context()));
    return pinned;
  }

  bool Reach(Block& block) override {
    if (!block.on_host()) return dynamic_cast<DeviceBlock&>(block).context() == context();
    auto* pinned = dynamic_cast<PinnedBlock*>(&block);
    return pinned != nullptr && CanPin(*pinned) && pinned->SegmentsIn(context()).ok();
  }

  bool IsPeer(const Device& other) const override { return &other == this; }
  absl::Status CanCopyStrided() const override { return absl::OkStatus(); }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override { return MakeStream(queues_); }

 private:
  const std::shared_ptr<Context>& context() const { return heap_->context(); }
  bool CanPin(const PinnedBlock& block) const {
    return info_.pins_shared_memory || !block.is_shared();
  }

  const DeviceInfo info_;
  const std::shared_ptr<Heap> heap_;
  const std::shared_ptr<Queues> queues_;
};

// No property says whether a driver can pin shared memory, so this tries it.
absl::StatusOr<bool> PinsSharedMemory(const std::shared_ptr<Context>& context) {
  HostMemoryLimiter limiter;
  ASSIGN_OR_RETURN(const auto shared, HostBlock::Create(kBlockBytes, limiter, {}));
  return Segment::Pin(context, {shared->host_data(), shared->size()}).ok();
}

absl::StatusOr<std::shared_ptr<Device>> Open(const PhysicalDevice& gpu,
                                             std::uint64_t software_bytes,
                                             std::shared_ptr<ErrorLatch> fault) {
  ASSIGN_OR_RETURN(const auto context, Context::Create(gpu, std::move(fault)));
  DeviceInfo info = gpu.info;
  ASSIGN_OR_RETURN(info.vulkan_memory_type, Segment::ChooseMemoryType(context));
  ASSIGN_OR_RETURN(info.pins_shared_memory, PinsSharedMemory(context));
  auto heap = std::make_shared<Heap>(context, info.vulkan_memory_type, software_bytes);
  info.total_bytes = heap->total_bytes();
  ASSIGN_OR_RETURN(auto queues, Queues::Create(context, info.vulkan_memory_type));
  return std::make_shared<VulkanDevice>(std::move(info), std::move(heap), std::move(queues));
}

// Of two drivers for one GPU, the first that can serve it is taken.
absl::StatusOr<std::vector<PhysicalDevice>> ListGpus() {
  ASSIGN_OR_RETURN(const auto instance, Instance::Create());
  ASSIGN_OR_RETURN(const auto handles, instance->PhysicalDevices());
  std::vector<PhysicalDevice> gpus;
  for (VkPhysicalDevice handle : handles) {
    PhysicalDevice gpu(instance, handle);
    const auto same = std::ranges::find_if(gpus, [&gpu](const PhysicalDevice& other) {
      return !gpu.info.uuid.empty() && other.info.uuid == gpu.info.uuid;
    });
    if (same == gpus.end()) {
      gpus.push_back(std::move(gpu));
    } else if (!same->ExpectUsable().ok()) {
      *same = std::move(gpu);
    }
  }
  std::ranges::stable_sort(gpus, {}, [](const PhysicalDevice& gpu) {
    return std::pair(gpu.is_software(),
                     gpu.properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU);
  });
  return gpus;
}

}  // namespace
}  // namespace gpumemd::server::vulkan

namespace gpumemd::server {

absl::StatusOr<std::vector<VisibleGpu>> ListVulkanDevices(std::uint64_t software_bytes) {
  constexpr std::uint32_t kNvidia = 0x10de;
  ASSIGN_OR_RETURN(auto gpus, vulkan::ListGpus());
  std::vector<VisibleGpu> visible;
  for (vulkan::PhysicalDevice& gpu : gpus) {
    gpu.info.id = fmt::format("vulkan:{}", visible.size());
    visible.push_back({.id = gpu.info.id,
                       .uuid = gpu.info.uuid,
                       .is_nvidia = gpu.properties.vendorID == kNvidia,
                       .is_software = gpu.is_software(),
                       .open = std::bind_front(vulkan::Open, gpu, software_bytes)});
  }
  return visible;
}

}  // namespace gpumemd::server
