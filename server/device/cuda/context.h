#pragma once

#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/cuda/driver.h"
#include "server/device/cuda/completion_flags.h"
#include "server/sync/error_latch.h"

namespace gpumemd::server {

// A GPU's one context. Everything made in it shares ownership of it, so it is released last; idle
// events and streams are kept for reuse and destroyed just before. Thread-safe.
class CudaContext {
 public:
  // An error that only a new process recovers from is also stored in `fault`.
  static absl::StatusOr<std::shared_ptr<CudaContext>> Create(const cuda::Driver& driver,
                                                             CUdevice device,
                                                             std::shared_ptr<ErrorLatch> fault);
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext();

  const cuda::Driver& driver() const { return driver_; }
  CUdevice device() const { return device_; }
  // May be null.
  CompletionFlags* flags() const { return flags_.get(); }

  // Makes a driver call with the context current. `action` describes it in an error.
  absl::Status Call(std::string_view action, absl::FunctionRef<CUresult(const cuda::Driver&)> call);
  // Returns `status`, having latched it if it means that the device is lost.
  absl::Status Observe(absl::Status status);

  absl::StatusOr<CUstream> TakeStream();
  absl::StatusOr<CUevent> TakeEvent();
  void Return(CUstream stream);
  void Return(CUevent event);

 private:
  CudaContext(const cuda::Driver& driver, CUdevice device, CUcontext context,
              std::shared_ptr<ErrorLatch> fault);

  template <typename Handle>
  Handle TakeIdle(std::vector<Handle>& idle);

  const cuda::Driver& driver_;
  const CUdevice device_;
  CUcontext context_;
  const std::shared_ptr<ErrorLatch> fault_;
  std::unique_ptr<CompletionFlags> flags_;

  std::mutex mutex_;  // Guards what follows.
  std::vector<CUstream> idle_streams_;
  std::vector<CUevent> idle_events_;
};

}  // namespace gpumemd::server
