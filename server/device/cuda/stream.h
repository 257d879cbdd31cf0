#pragma once

#include <memory>

#include "server/device/cuda/context.h"
#include "server/device/cuda/kernel_module.h"
#include "server/device/device.h"

namespace gpumemd::server {

absl::StatusOr<std::unique_ptr<Stream>> MakeCudaStream(std::shared_ptr<CudaContext> context,
                                                       std::shared_ptr<const KernelModule> kernels);

}  // namespace gpumemd::server
