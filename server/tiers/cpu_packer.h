#pragma once

#include "server/tiers/packer.h"

namespace gpumemd::server {

// Fails with kBadFile if the packed chunk is malformed.
absl::Status UnpackTo(std::byte* plain, const Chunk& chunk, const std::byte* packed);

// Packs on the calling thread. A GPU's chunks pass through `staging`, which is otherwise not
// needed.
absl::StatusOr<std::unique_ptr<Packer>> MakeCpuPacker(const Blocks& blocks, Device& device,
                                                      StagingPool* staging);

}  // namespace gpumemd::server
