#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "server/device/cuda/context.h"
#include "server/device/packing.h"
#include "server/device/strided_copy.h"

namespace gpumemd::server {

// The kernels, loaded into one context. Thread-safe.
class KernelModule {
 public:
  // Has the driver compile them now if it must, so that no copy waits for that. A GPU whose kernels
  // do not load still serves all else, so a failure is kept in status().
  static std::shared_ptr<const KernelModule> Load(std::shared_ptr<CudaContext> context,
                                                  std::uint32_t compute_capability_major);
  KernelModule(const KernelModule&) = delete;
  KernelModule& operator=(const KernelModule&) = delete;
  ~KernelModule() { Unload(); }

  const absl::Status& status() const { return status_; }

  absl::Status Launch(const StridedCopy& copy, CUstream stream) const;
  absl::Status Launch(const packing::Call<BlockAddress>& asked, CUstream stream) const;

 private:
  explicit KernelModule(std::shared_ptr<CudaContext> context) : context_(std::move(context)) {}

  absl::Status LoadBestImage(std::uint32_t compute_capability_major);
  absl::Status LoadImage(const void* image);
  absl::Status Find(const std::string& name, CUfunction& function);
  void Unload();

  const std::shared_ptr<CudaContext> context_;
  absl::Status status_;
  CUmodule module_ = nullptr;
  // By the kind of their arguments, then by the logarithm of their word's size.
  std::array<std::array<CUfunction, 5>, 2> functions_{};
  std::vector<CUfunction> packing_functions_;  // As GPUMEMD_PACKING_KERNELS lists them.
};

}  // namespace gpumemd::server
