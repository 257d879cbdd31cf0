#include "client/core/gpu.h"

#include <array>
#include <atomic>
#include <bit>
#include <cstdlib>

#include "common/base/gpu_name.h"
#include "common/base/status.h"
#include "common/cuda/virtual_memory.h"

namespace gpumemd::core {
namespace {

using cuda::Driver;

// A bit for each ordinal. Global, as CUDA's contexts are.
std::atomic<std::uint64_t> mapped_gpus = 0;

// While any thread captures a graph, CUDA forbids some calls and invalidates the capture if they
// are made. This allows them on the current thread.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) { exchanged_ = Exchange(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    if (exchanged_) Exchange();
  }

 private:
  bool Exchange() { return driver_.ThreadExchangeStreamCaptureMode(&mode_) == CUDA_SUCCESS; }

  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool exchanged_ = false;
};

// Waits for a context's kernels. cuCtxSynchronize would invalidate any graph capture in the
// context, whatever the mode, and no call tells whether there is one. Unregistering host memory
// waits for the same work and leaves captures intact.
CUresult WaitInContext(const Driver& driver, CUcontext context) {
  struct alignas(4096) Page {
    std::array<std::byte, 4096> bytes;
  };
  const cuda::ScopedContext scope(driver, context);
  if (scope.result() != CUDA_SUCCESS) return scope.result();
  const RelaxedCapture relaxed(driver);
  const auto page = std::make_unique<Page>();
  return driver.MemHostRegister(page.get(), sizeof(Page), 0) == CUDA_SUCCESS
             ? driver.MemHostUnregister(page.get())
             : driver.CtxSynchronize();
}

StatusOr<CUdevice> FindByUuid(const Driver& driver, const std::string& uuid) {
  int count = 0;
  RETURN_IF_ERROR(driver.Check(driver.DeviceGetCount(&count), "counting GPUs"));
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    RETURN_IF_ERROR(driver.Check(driver.DeviceGet(&device, ordinal), "finding a GPU"));
    // A GPU that does not answer must not hide the others.
    if (SameUuid(uuid, driver.Uuid(device).value_or(""))) return device;
  }
  return Error(Reason::kUnknownDevice, "it is not among the {} that CUDA shows", count);
}

// Mapping needs no context, but using the memory does, and CUDA's error then would not say why.
Status ExpectContextPossible(const Driver& driver, CUdevice device, const std::string& name) {
  unsigned flags = 0;
  int active = 0;
  driver.DevicePrimaryCtxGetState(device, &flags, &active);
  if (active != 0 || !driver.IsExclusive(device)) return OkStatus();
  if (const auto context = driver.RetainContext(device); !context.ok()) {
    return Error(Reason::kDeviceError, "this process cannot use the daemon's {}: {}; {}", name,
                 MessageOf(context.status()), kExclusiveModeRemedy);
  }
  driver.DevicePrimaryCtxRelease(device);
  return OkStatus();
}

class GpuReservation final : public Reservation {
 public:
  GpuReservation(const Driver& driver, CUdevice device, std::unique_ptr<cuda::AddressRange> range)
      : driver_(driver), device_(device), range_(std::move(range)) {}
  ~GpuReservation() override {
    const RelaxedCapture relaxed(driver_);
    imported_.reset();
    range_.reset();
  }

  std::byte* data() const override { return range_->data(); }
  std::optional<int> cuda_device() const override { return device_; }

  Status Import(int descriptor, bool writable) override {
    const RelaxedCapture relaxed(driver_);
    ASSIGN_OR_RETURN(imported_, cuda::PhysicalMemory::Import(driver_, descriptor));
    writable_ = writable;
    return OkStatus();
  }

  Status Install() override {
    const RelaxedCapture relaxed(driver_);
    range_->Unmap();
    RETURN_IF_ERROR(range_->Map(*imported_));
    imported_.reset();  // The mapping keeps the memory alive without it.
    return range_->Grant(device_, writable_);
  }

  void Discard() override {
    const RelaxedCapture relaxed(driver_);
    imported_.reset();
  }

  void Unmap() override {
    const RelaxedCapture relaxed(driver_);
    range_->Unmap();
  }

 private:
  const Driver& driver_;
  const CUdevice device_;
  std::unique_ptr<cuda::AddressRange> range_;
  std::unique_ptr<cuda::PhysicalMemory> imported_;
  bool writable_ = false;
};

}  // namespace

StatusOr<int> FindGpu(const std::string& device, const std::string& uuid) {
  const StatusOr<const Driver*> loaded = Driver::Load();
  StatusOr<CUdevice> found = loaded.ok() ? FindByUuid(**loaded, uuid) : loaded.status();
  if (found.ok()) return found;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return Error(Reason::kUnknownDevice, "this process cannot see {}, the daemon's {}: {}{}", uuid,
               device, MessageOf(found.status()),
               visible != nullptr ? "; CUDA_VISIBLE_DEVICES is " + Quote(visible) : "");
}

StatusOr<std::unique_ptr<Reservation>> ReserveOnGpu(const ExportedBlock& block) {
  ASSIGN_OR_RETURN(const CUdevice device, FindGpu(block.device, block.device_uuid));
  ASSIGN_OR_RETURN(const Driver* const driver, Driver::Load());
  const RelaxedCapture relaxed(*driver);
  RETURN_IF_ERROR(ExpectContextPossible(*driver, device, block.device));
  ASSIGN_OR_RETURN(auto range, cuda::AddressRange::Reserve(*driver, block.size_bytes));
  mapped_gpus |= std::uint64_t{1} << device;
  return std::make_unique<GpuReservation>(*driver, device, std::move(range));
}

bool HasMappedGpus() { return mapped_gpus != 0; }

Status WaitForKernels() {
  if (!HasMappedGpus()) return OkStatus();
  ASSIGN_OR_RETURN(const Driver* const driver, Driver::Load());
  const auto check = [driver](CUresult result) {
    return driver->Check(result, "waiting for this process's kernels");
  };
  CUcontext current = nullptr;
  RETURN_IF_ERROR(check(driver->CtxGetCurrent(&current)));
  Status status = current != nullptr ? check(WaitInContext(*driver, current)) : OkStatus();
  for (std::uint64_t left = mapped_gpus; left != 0; left &= left - 1) {
    const CUdevice device = std::countr_zero(left);
    unsigned flags = 0;
    int active = 0;
    RETURN_IF_ERROR(check(driver->DevicePrimaryCtxGetState(device, &flags, &active)));
    if (active == 0) continue;
    ASSIGN_OR_RETURN(CUcontext primary, driver->RetainContext(device));
    if (primary != current) status.Update(check(WaitInContext(*driver, primary)));
    driver->DevicePrimaryCtxRelease(device);
  }
  return status;
}

Status CopyOnGpu(int ordinal, void* to, const void* from, std::size_t size) {
  ASSIGN_OR_RETURN(const Driver* const driver, Driver::Load());
  ASSIGN_OR_RETURN(CUcontext primary, driver->RetainContext(ordinal));
  const CUresult result = [&] {
    const cuda::ScopedContext scope(*driver, primary);
    if (scope.result() != CUDA_SUCCESS) return scope.result();
    const CUresult queued =
        driver->MemcpyAsync(cuda::ToDevicePointer(to), cuda::ToDevicePointer(from), size, nullptr);
    return queued == CUDA_SUCCESS ? driver->StreamSynchronize(nullptr) : queued;
  }();
  driver->DevicePrimaryCtxRelease(ordinal);
  return driver->Check(result, "copying from a GPU tensor");
}

}  // namespace gpumemd::core
