#include "server/device/vulkan/block.h"

#include "common/base/vulkan_segments.h"
#include "common/status.h"
#include "server/device/cpu/private_block.h"
#include "server/log/log.h"

namespace gpumemd::server::vulkan {

absl::StatusOr<std::unique_ptr<Block>> DeviceBlock::Create(const std::shared_ptr<Heap>& heap,
                                                           std::uint64_t size) {
  // Drivers would rather put the rest in host memory than refuse it.
  if (const std::uint64_t free = heap->FreeBytes(); size > free) {
    return Error(Reason::kOutOfMemory, "the driver's budget has {} left", FormatSize(free));
  }
  std::unique_ptr<DeviceBlock> block(new DeviceBlock(heap, size));
  for (const std::uint64_t bytes : VulkanSegmentSizes(size)) {
    ASSIGN_OR_RETURN(Segment segment,
                     Segment::Allocate(heap->context(), heap->memory_type(), bytes));
    block->segments_.push_back(std::move(segment));
  }
  return block;
}

absl::StatusOr<std::unique_ptr<Block>> DeviceBlock::Import(const std::shared_ptr<Heap>& heap,
                                                           const UniqueFd& descriptor,
                                                           std::uint64_t size) {
  ASSIGN_OR_RETURN(auto descriptors, SplitVulkanDescriptor(descriptor.get(), size));
  std::unique_ptr<DeviceBlock> block(new DeviceBlock(heap, size));
  for (const std::uint64_t bytes : VulkanSegmentSizes(size)) {
    ASSIGN_OR_RETURN(Segment segment,
                     Segment::Import(heap->context(), heap->memory_type(), bytes,
                                     std::move(descriptors[block->segments_.size()])));
    block->segments_.push_back(std::move(segment));
  }
  return block;
}

absl::StatusOr<UniqueFd> DeviceBlock::Export(bool /*writable*/) const {
  if (const DeviceInfo& info = context()->gpu().info; !info.vmm_export) {
    return Error(Reason::kUnsupported, "the driver cannot export the memory of {}", info.id);
  }
  std::vector<UniqueFd> descriptors;
  for (const Segment& segment : segments_) {
    ASSIGN_OR_RETURN(descriptors.emplace_back(), segment.Export());
  }
  ASSIGN_OR_RETURN(UniqueFd joined, JoinVulkanDescriptors(std::move(descriptors)));
  return joined;
}

bool PinnedBlock::is_shared() const { return dynamic_cast<PrivateBlock*>(host_.get()) == nullptr; }

absl::StatusOr<std::span<const Segment>> PinnedBlock::SegmentsIn(
    const std::shared_ptr<Context>& context) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = imports_.try_emplace(context.get());
  absl::StatusOr<std::vector<Segment>>& segments = entry->second;
  if (is_new) {
    segments = ImportInto(context);
    if (!segments.ok()) WriteLog(Level::kWarning, MessageOf(segments.status()));
  }
  RETURN_IF_ERROR(segments.status());
  return *segments;
}

absl::StatusOr<std::vector<Segment>> PinnedBlock::ImportInto(
    const std::shared_ptr<Context>& context) const {
  std::vector<Segment> segments;
  for (const std::uint64_t bytes : VulkanSegmentSizes(size())) {
    auto segment =
        Segment::Pin(context, {host_data() + (segments.size() * kVulkanSegmentBytes), bytes});
    if (ReasonOf(segment.status()) == Reason::kDeviceLost) return segment.status();
    if (!segment.ok()) {
      return Error(Reason::kPinningRefused,
                   "{} cannot pin {} of host memory: {}; the host may be short of memory, or the "
                   "daemon's memlock limit too low",
                   context->gpu().info.id, FormatSize(size()), MessageOf(segment.status()));
    }
    segments.push_back(*std::move(segment));
  }
  return segments;
}

}  // namespace gpumemd::server::vulkan
