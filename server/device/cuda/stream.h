#pragma once

#include <memory>

#include "server/device/cuda/context.h"
#include "server/device/cuda/copy_kernels.h"
#include "server/device/device.h"

namespace gpumemd::server {

absl::StatusOr<std::unique_ptr<Stream>> MakeCudaStream(std::shared_ptr<CudaContext> context,
                                                       std::shared_ptr<const CopyKernels> kernels);

}  // namespace gpumemd::server
