// All of a bundle but its bytes, as it goes from one daemon to another.

#pragma once

#include <string>

#include "server/peers/bundle_chunks.h"
#include "server/peers/peer_link.h"

namespace gpumemd::server {

// The bundle's digests must be known.
Description Describe(const BundleChunks& bundle);

// The bundle that was described, with a footprint on this daemon's devices and no memory. Its
// tensors go to `device`. Without one they go to the default device, or if they were published on
// several, to those of the same names.
absl::StatusOr<Bundle> PlanCopy(const Description& description, const Pools& pools,
                                const std::string& device, const Limits& limits);

}  // namespace gpumemd::server
