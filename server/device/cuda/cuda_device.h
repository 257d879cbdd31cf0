// The CUDA backend, behind an interface that shows no CUDA types.

#pragma once

#include <memory>
#include <vector>

#include "server/device/device.h"
#include "server/device/error_latch.h"

namespace gpumemd::server {

// The GPUs that the driver shows, by ordinal; at least one. Makes no context.
absl::StatusOr<std::vector<DeviceInfo>> ListCudaDevices();

// Makes the context of one of them. An error that only a new process recovers from is also stored
// in `fault`.
absl::StatusOr<std::shared_ptr<Device>> OpenCudaDevice(int ordinal,
                                                       std::shared_ptr<ErrorLatch> fault);

}  // namespace gpumemd::server
