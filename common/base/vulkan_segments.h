// How a block of a Vulkan device is made of several allocations, and still has one descriptor. See
// ExportedBlock in memory.proto. Keepers hold such descriptors, so this never changes.

#pragma once

#include <cstdint>
#include <vector>

#include "common/base/status.h"
#include "common/base/unique_fd.h"

namespace gpumemd {

// The largest allocation that every driver can make.
inline constexpr std::uint64_t kVulkanSegmentBytes = std::uint64_t{1} << 30;

// All but the last have kVulkanSegmentBytes.
std::vector<std::uint64_t> VulkanSegmentSizes(std::uint64_t block_bytes);

// A block's descriptor, from those of its segments.
StatusOr<UniqueFd> JoinVulkanDescriptors(std::vector<UniqueFd> segments);
// The inverse of that, as often as it is called.
StatusOr<std::vector<UniqueFd>> SplitVulkanDescriptor(int block, std::uint64_t block_bytes);

}  // namespace gpumemd
