#include "client/cli/doctor/checks.h"
#include "common/cuda/driver.h"
#include "common/status.h"

namespace gpumemd::cli {

bool BuiltWithCuda() { return true; }

absl::StatusOr<std::vector<LocalGpu>> VisibleGpus() {
  ASSIGN_OR_RETURN(const cuda::Driver* const driver, cuda::Driver::Load());
  int count = 0;
  RETURN_IF_ERROR(driver->Check(driver->DeviceGetCount(&count), "counting GPUs"));
  std::vector<LocalGpu> gpus(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    RETURN_IF_ERROR(driver->Check(driver->DeviceGet(&device, ordinal), "finding a GPU"));
    gpus[ordinal] = {driver->Uuid(device).value_or(""), driver->IsExclusive(device)};
  }
  return gpus;
}

}  // namespace gpumemd::cli
