#include "server/device/cuda/context.h"

#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<std::shared_ptr<CudaContext>> CudaContext::Create(
    const cuda::Driver& driver, CUdevice device, std::shared_ptr<ErrorLatch> fault) {
  ASSIGN_OR_RETURN(CUcontext context, driver.RetainContext(device));
  return std::shared_ptr<CudaContext>(new CudaContext(driver, device, context, std::move(fault)));
}

CudaContext::CudaContext(const cuda::Driver& driver, CUdevice device, CUcontext context,
                         std::shared_ptr<ErrorLatch> fault)
    : driver_(driver), device_(device), context_(context), fault_(std::move(fault)) {
  const cuda::ScopedContext current(driver_, context_);
  if (current.result() == CUDA_SUCCESS) flags_ = CompletionFlags::Create(driver_);
}

CudaContext::~CudaContext() {
  {
    const cuda::ScopedContext current(driver_, context_);
    flags_ = nullptr;
    for (CUevent event : idle_events_) driver_.EventDestroy(event);
    for (CUstream stream : idle_streams_) driver_.StreamDestroy(stream);
  }
  driver_.DevicePrimaryCtxRelease(device_);
}

absl::Status CudaContext::Call(std::string_view action,
                               absl::FunctionRef<CUresult(const cuda::Driver&)> call) {
  const cuda::ScopedContext current(driver_, context_);
  const CUresult result = current.result() == CUDA_SUCCESS ? call(driver_) : current.result();
  return Observe(driver_.Check(result, action));
}

absl::Status CudaContext::Observe(absl::Status status) {
  if (!status.ok() && ReasonOf(status) == Reason::kDeviceLost) {
    fault_->Update(Annotate(status, fmt::format("cuda:{} is lost", device_)));
    return fault_->status();
  }
  return status;
}

template <typename Handle>
Handle CudaContext::TakeIdle(std::vector<Handle>& idle) {
  const std::lock_guard lock(mutex_);
  if (idle.empty()) return nullptr;
  Handle handle = idle.back();
  idle.pop_back();
  return handle;
}

absl::StatusOr<CUstream> CudaContext::TakeStream() {
  CUstream stream = TakeIdle(idle_streams_);
  if (stream != nullptr) return stream;
  RETURN_IF_ERROR(Call("creating a stream", [&](const cuda::Driver& driver) {
    return driver.StreamCreate(&stream, CU_STREAM_NON_BLOCKING);
  }));
  return stream;
}

absl::StatusOr<CUevent> CudaContext::TakeEvent() {
  CUevent event = TakeIdle(idle_events_);
  if (event != nullptr) return event;
  RETURN_IF_ERROR(Call("creating an event", [&](const cuda::Driver& driver) {
    return driver.EventCreate(&event, CU_EVENT_DISABLE_TIMING);
  }));
  return event;
}

void CudaContext::Return(CUstream stream) {
  const std::lock_guard lock(mutex_);
  idle_streams_.push_back(stream);
}

void CudaContext::Return(CUevent event) {
  const std::lock_guard lock(mutex_);
  idle_events_.push_back(event);
}

}  // namespace gpumemd::server
