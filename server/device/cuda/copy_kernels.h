#pragma once

#include <array>
#include <memory>

#include "server/device/cuda/context.h"
#include "server/device/strided_copy.h"

namespace gpumemd::server {

// The copy kernels, loaded into one context. Thread-safe.
class CopyKernels {
 public:
  // Has the driver compile them now if it must, so that no copy waits for that. A GPU whose kernels
  // do not load still serves all else, so a failure is kept in status().
  static std::shared_ptr<const CopyKernels> Load(std::shared_ptr<CudaContext> context,
                                                 std::uint32_t compute_capability_major);
  CopyKernels(const CopyKernels&) = delete;
  CopyKernels& operator=(const CopyKernels&) = delete;
  ~CopyKernels() { Unload(); }

  const absl::Status& status() const { return status_; }

  absl::Status Launch(const StridedCopy& copy, CUstream stream) const;

 private:
  explicit CopyKernels(std::shared_ptr<CudaContext> context) : context_(std::move(context)) {}

  absl::Status LoadBestImage(std::uint32_t compute_capability_major);
  absl::Status LoadImage(const void* image);
  void Unload();

  const std::shared_ptr<CudaContext> context_;
  absl::Status status_;
  CUmodule module_ = nullptr;
  // By the kind of their arguments, then by the logarithm of their word's size.
  std::array<std::array<CUfunction, 5>, 2> functions_{};
};

}  // namespace gpumemd::server
