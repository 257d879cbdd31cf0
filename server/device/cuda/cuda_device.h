// The CUDA backend, behind an interface that shows no CUDA types.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/device/device.h"
#include "server/sync/error_latch.h"

namespace gpumemd::server {

// A GPU that the driver shows, usable or not.
struct VisibleGpu {
  int ordinal = 0;
  std::string id;
  // Empty if the GPU does not answer.
  std::string uuid;
  // Whether a context of the daemon's would keep all other processes from having one.
  bool exclusive = false;
};

// By ordinal; at least one. Makes no context. The error is kUnsupported if there is no driver or it
// finds no GPU, and has another reason if the driver is there and fails.
absl::StatusOr<std::vector<VisibleGpu>> ListCudaDevices();

// Makes the context of one of them. An error that only a new process recovers from is also stored
// in `fault`.
absl::StatusOr<std::shared_ptr<Device>> OpenCudaDevice(int ordinal,
                                                       std::shared_ptr<ErrorLatch> fault);

}  // namespace gpumemd::server
