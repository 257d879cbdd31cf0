// Stands in for gpu.cc in a build without the CUDA Toolkit.

#include "client/core/gpu.h"

namespace gpumemd::core {
namespace {

Status NoCudaSupport() {
  return Error(Reason::kUnsupported,
               "GPU memory cannot be reached: this library was built without the CUDA Toolkit");
}

}  // namespace

StatusOr<int> FindGpu(const std::string&, const std::string&) { return NoCudaSupport(); }
StatusOr<std::unique_ptr<Reservation>> ReserveOnGpu(const ExportedBlock&) {
  return NoCudaSupport();
}
bool HasMappedGpus() { return false; }
Status WaitForKernels() { return OkStatus(); }
Status CopyOnGpu(int, void*, const void*, std::size_t) { return NoCudaSupport(); }

}  // namespace gpumemd::core
