// Stands in for gpu.cc in a build without the CUDA Toolkit.

#include "client/cpp/local/gpu.h"
#include "common/status.h"

namespace gpumemd::internal {

absl::StatusOr<std::unique_ptr<Reservation>> ReserveOnGpu(const v1::ExportedBlock& block) {
  return Error(Reason::kUnsupported,
               "cannot map memory of {}: this library was built without the CUDA Toolkit",
               block.device());
}

absl::Status FinishKernels(int /*cuda_device*/) { return absl::OkStatus(); }

}  // namespace gpumemd::internal
