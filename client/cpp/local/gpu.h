// All that the client does with CUDA. The driver is loaded when GPU memory is first mapped.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/cpp/local/reservation.h"

namespace gpumemd::internal {

// Makes no context, and leaves the current one as it is.
absl::StatusOr<std::unique_ptr<Reservation>> ReserveOnGpu(const v1::ExportedBlock& block);

// Waits for this process's kernels in the GPU's primary context, and in the current one.
absl::Status FinishKernels(int cuda_device);

}  // namespace gpumemd::internal
