#pragma once

#include <vector>

#include "server/catalogue/bundle.h"

namespace gpumemd::server {

// Cuts all of a bundle's storage into chunks, in the order of blocks and offsets. Each has the
// codec of the dtype that most of it has, and no place in a copy yet.
std::vector<Chunk> PlanChunks(const Bundle& bundle);

}  // namespace gpumemd::server
