#pragma once

#include "server/tiers/packer.h"

namespace gpumemd::server {

// Packs on the calling thread. A GPU's chunks pass through `staging`, which is otherwise not
// needed.
absl::StatusOr<std::unique_ptr<Packer>> MakeCpuPacker(const Blocks& blocks, Device& device,
                                                      StagingPool* staging);

}  // namespace gpumemd::server
