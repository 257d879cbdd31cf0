#pragma once

#include "server/tiers/packer.h"

namespace gpumemd::server {

// Room for a packed chunk, for the same chunk unpacked again as a check, and for the check's
// result.
inline constexpr std::uint64_t kLeastScratchBytes = (2 * packing::kChunkBytes) + kBlockBytes;

// Packs by the kernels of the pool's GPU, so that only packed bytes cross the bus. Null if it has
// no kernels, or no room for the scratch memory.
absl::StatusOr<std::unique_ptr<Packer>> MakeGpuPacker(const Blocks& blocks,
                                                      const std::shared_ptr<BlockPool>& pool,
                                                      StagingPool& staging,
                                                      std::uint64_t scratch_bytes);

}  // namespace gpumemd::server
