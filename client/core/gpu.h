// All that a client does with CUDA. The driver is loaded when it is first needed. Nothing here
// disturbs the capture of a CUDA graph, except CopyOnGpu, or changes the current context.

#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "client/core/reservation.h"

namespace gpumemd::core {

// This process's ordinal for the GPU that the daemon calls `device`.
StatusOr<int> FindGpu(const std::string& device, const std::string& uuid);

// Makes no context.
StatusOr<std::unique_ptr<Reservation>> ReserveOnGpu(const ExportedBlock& block);

// Whether this process has ever mapped GPU memory.
bool HasMappedGpus();
// Waits for this process's kernels in the primary context of each GPU whose memory it has ever
// mapped, and in the current context. The error is kDeviceLost if kernels can run no more.
Status WaitForKernels();

// Copies between any two addresses, after the work of the GPU's legacy default stream.
Status CopyOnGpu(int ordinal, void* to, const void* from, std::size_t size);

}  // namespace gpumemd::core
