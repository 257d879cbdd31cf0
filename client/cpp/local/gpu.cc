#include "client/cpp/local/gpu.h"

#include <cstdlib>

#include "common/cuda/virtual_memory.h"
#include "common/device_name.h"
#include "common/status.h"

namespace gpumemd::internal {
namespace {

using cuda::Driver;

absl::StatusOr<CUdevice> FindByUuid(const Driver& driver, const std::string& uuid) {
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
absl::Status ExpectContextPossible(const Driver& driver, CUdevice device, const std::string& name) {
  unsigned flags = 0;
  int active = 0;
  driver.DevicePrimaryCtxGetState(device, &flags, &active);
  if (active != 0 || !driver.IsExclusive(device)) return absl::OkStatus();
  if (const auto context = driver.RetainContext(device); !context.ok()) {
    return Error(Reason::kDeviceError, "this process cannot use the daemon's {}: {}; {}", name,
                 MessageOf(context.status()), kExclusiveModeRemedy);
  }
  driver.DevicePrimaryCtxRelease(device);
  return absl::OkStatus();
}

class GpuReservation final : public Reservation {
 public:
  GpuReservation(const Driver& driver, CUdevice device, std::unique_ptr<cuda::AddressRange> range)
      : driver_(driver), device_(device), range_(std::move(range)) {}

  std::byte* data() const override { return range_->data(); }
  std::optional<int> cuda_device() const override { return device_; }

  absl::Status Map(int descriptor, bool writable) override {
    // The mapping keeps the memory alive without the handle.
    ASSIGN_OR_RETURN(const auto memory, cuda::PhysicalMemory::Import(driver_, descriptor));
    RETURN_IF_ERROR(range_->Map(*memory));
    return range_->Grant(device_, writable);
  }

  void Unmap() override { range_->Unmap(); }

 private:
  const Driver& driver_;
  const CUdevice device_;
  const std::unique_ptr<cuda::AddressRange> range_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Reservation>> ReserveOnGpu(const v1::ExportedBlock& block) {
  const absl::StatusOr<const Driver*> loaded = Driver::Load();
  const auto device = loaded.ok() ? FindByUuid(**loaded, block.device_uuid()) : loaded.status();
  if (!device.ok()) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return Error(Reason::kUnknownDevice, "this process cannot see {}, the daemon's {}: {}{}",
                 block.device_uuid(), block.device(), MessageOf(device.status()),
                 visible != nullptr ? "; CUDA_VISIBLE_DEVICES is " + Quote(visible) : "");
  }
  RETURN_IF_ERROR(ExpectContextPossible(**loaded, *device, block.device()));
  ASSIGN_OR_RETURN(auto range, cuda::AddressRange::Reserve(**loaded, block.size_bytes()));
  return std::make_unique<GpuReservation>(**loaded, *device, std::move(range));
}

absl::Status FinishKernels(int cuda_device) {
  ASSIGN_OR_RETURN(const Driver* const driver, Driver::Load());
  const auto check = [driver](CUresult result) {
    return driver->Check(result, "waiting for this process's kernels");
  };
  CUcontext current = nullptr;
  RETURN_IF_ERROR(check(driver->CtxGetCurrent(&current)));
  if (current != nullptr) RETURN_IF_ERROR(check(driver->CtxSynchronize()));

  unsigned flags = 0;
  int active = 0;
  RETURN_IF_ERROR(check(driver->DevicePrimaryCtxGetState(cuda_device, &flags, &active)));
  if (active == 0) return absl::OkStatus();
  CUcontext primary = nullptr;
  RETURN_IF_ERROR(check(driver->DevicePrimaryCtxRetain(&primary, cuda_device)));
  CUresult result = CUDA_SUCCESS;
  if (primary != current) {
    const cuda::ScopedContext scope(*driver, primary);
    result = scope.result() == CUDA_SUCCESS ? driver->CtxSynchronize() : scope.result();
  }
  driver->DevicePrimaryCtxRelease(cuda_device);
  return check(result);
}

}  // namespace gpumemd::internal
