// The CUDA backend, behind an interface that shows no CUDA types.

#pragma once

#include <vector>

#include "server/device/visible_gpu.h"

namespace gpumemd::server {

// By ordinal; at least one. Makes no context. The error is kUnsupported if there is no driver or it
// finds no GPU, and has another reason if the driver is there and fails.
absl::StatusOr<std::vector<VisibleGpu>> ListCudaDevices();

}  // namespace gpumemd::server
