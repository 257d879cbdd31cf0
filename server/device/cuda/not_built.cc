// Stands in for the CUDA backend in a build without the CUDA Toolkit.

#include "common/status.h"
#include "server/device/cuda/cuda_device.h"

namespace gpumemd::server {

absl::StatusOr<std::vector<VisibleGpu>> ListCudaDevices() {
  return Error(Reason::kUnsupported, "this gpumemd was built without the CUDA Toolkit");
}

}  // namespace gpumemd::server
