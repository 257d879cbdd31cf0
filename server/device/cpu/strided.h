#pragma once

#include "server/device/strided_copy.h"

namespace gpumemd::server {

// Copies host memory in blocks that fit the cache, on up to `max_threads` threads.
void CopyOnCpu(const StridedCopy& copy, unsigned max_threads);

}  // namespace gpumemd::server
