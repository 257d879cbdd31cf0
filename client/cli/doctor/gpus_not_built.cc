#include "client/cli/doctor/checks.h"
#include "common/status.h"

namespace gpumemd::cli {

bool BuiltWithCuda() { return false; }

absl::StatusOr<std::vector<LocalGpu>> VisibleGpus() {
  return Error(Reason::kUnsupported, "this gpumemctl was built without the CUDA Toolkit's headers");
}

}  // namespace gpumemd::cli
