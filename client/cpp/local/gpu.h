// All that the client does with CUDA. The driver is loaded when GPU memory is first mapped.

#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "gpumemd/v1/memory.pb.h"

namespace gpumemd::internal {

// A block in this process's address space.
struct MappedBlock {
  std::shared_ptr<std::byte> data;  // Unmaps it.
  std::optional<int> cuda_device;
};

// Makes no context, and leaves the current one as it is.
absl::StatusOr<MappedBlock> MapGpuBlock(const v1::ExportedBlock& block, int descriptor,
                                        bool writable);

// Waits for this process's kernels in the GPU's primary context, and in the current one.
absl::Status FinishKernels(int cuda_device);

}  // namespace gpumemd::internal
