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

// The sizes of a block's segments. All but the last have kVulkanSegmentBytes.
std::vector<std::uint64_t> VulkanSegmentSizes(std::uint64_t block_bytes);

// A block's descriptor, from those of its segments.
StatusOr<UniqueFd> JoinVulkanDescriptors(std::vector<UniqueFd> segments);
// The descriptors of a block's segments. It does not consume `block`, and so can be repeated.
StatusOr<std::vector<UniqueFd>> SplitVulkanDescriptor(int block, std::uint64_t block_bytes);

}  // namespace gpumemd
