#include "common/cuda/driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "common/base/environment.h"
#include "common/base/gpu_name.h"
#include "common/base/status.h"

namespace gpumemd::cuda {
namespace {

// Errors after which the process cannot use CUDA again. By number, as older headers lack some.
constexpr std::array kStickyErrors = {
    214,                           // ECC_UNCORRECTABLE
    220,                           // NVLINK_UNCORRECTABLE
    226,                           // CONTAINED
    700,                           // ILLEGAL_ADDRESS
    702,                           // LAUNCH_TIMEOUT
    710,                           // ASSERT
    714, 715, 716, 717, 718, 719,  // HARDWARE_STACK_ERROR to LAUNCH_FAILED
    721,                           // TENSOR_MEMORY_LEAK
    810,                           // MPS_CLIENT_TERMINATED
    911,                           // EXTERNAL_DEVICE
};

// The first form of cuGetProcAddress, which every driver since CUDA 11.3 exports by this name.
using GetProcAddress = CUresult (*)(const char*, void**, int, cuuint64_t);

Status DriverLacks(std::string_view function) {
  return Error(Reason::kDeviceError, "the CUDA driver is too old: it lacks {}; install {} or later",
               function, kOldestDriver);
}

template <typename Function>
Status Resolve(GetProcAddress lookup, const char* name, int version, Function& function) {
  void* address = nullptr;
  // An unknown name gives success and a null pointer.
  if (lookup(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM) != CUDA_SUCCESS ||
      address == nullptr) {
    return DriverLacks(name);
  }
  function = reinterpret_cast<Function>(address);
  return OkStatus();
}

StatusOr<Driver> LoadOnce() {
  // Never closed: the driver's threads run until the process ends.
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return Error(Reason::kUnsupported, "the CUDA driver cannot be loaded: {}", ::dlerror());
  }
  const auto lookup = reinterpret_cast<GetProcAddress>(::dlsym(library, "cuGetProcAddress"));
  if (lookup == nullptr) return DriverLacks("cuGetProcAddress");
  // The toolkit's stub for linking gives this for every call.
  if (void* init = nullptr; lookup("cuInit", &init, 2000, 0) == CUDA_ERROR_STUB_LIBRARY) {
    return Error(Reason::kUnsupported, "libcuda.so.1 is the CUDA Toolkit's stub, not a driver");
  }
  Driver driver;
  Status status;
#define GPUMEMD_RESOLVE(name, version) \
  status.Update(Resolve(lookup, "cu" #name, version, driver.name));
  GPUMEMD_CUDA_FUNCTIONS(GPUMEMD_RESOLVE)
#undef GPUMEMD_RESOLVE
  RETURN_IF_ERROR(status);
  const CUresult result = driver.Init(0);
  status = driver.Check(result, "starting the CUDA driver");
  if (result == CUDA_ERROR_NO_DEVICE) return MakeError(Reason::kUnsupported, MessageOf(status));
  RETURN_IF_ERROR(status);
  return driver;
}

int ComputeModeOf(const Driver& driver, CUdevice device) {
  int mode = CU_COMPUTEMODE_DEFAULT;
  driver.DeviceGetAttribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device);
  return mode;
}

bool UsesMps(const Driver& driver, CUdevice device) {
  int enabled = 0;
  const auto attribute = static_cast<CUdevice_attribute>(kMpsEnabledAttribute);
  if (driver.DeviceGetAttribute(&enabled, attribute, device) == CUDA_SUCCESS) return enabled != 0;
  // A driver that cannot be asked uses MPS if it finds this socket.
  const std::string control =
      OrEnvironment({}, "CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps") + "/control";
  return ::access(control.c_str(), F_OK) == 0;
}

}  // namespace

StatusOr<const Driver*> Driver::Load() {
  static const auto& driver = *new StatusOr<Driver>(LoadOnce());
  RETURN_IF_ERROR(driver);
  return &*driver;
}

Status Driver::Check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return OkStatus();
  Reason reason = result == CUDA_ERROR_OUT_OF_MEMORY ? Reason::kOutOfMemory : Reason::kDeviceError;
  if (std::ranges::find(kStickyErrors, result) != kStickyErrors.end()) reason = Reason::kDeviceLost;
  const char* name = nullptr;
  const char* text = nullptr;
  if (GetErrorName(result, &name) != CUDA_SUCCESS ||
      GetErrorString(result, &text) != CUDA_SUCCESS) {
    return Error(reason, "{} failed with CUDA error {}", action, static_cast<int>(result));
  }
  return Error(reason, "{} failed with {} ({})", action, name, text);
}

StatusOr<std::string> Driver::Name(CUdevice device) const {
  std::array<char, 256> name{};
  RETURN_IF_ERROR(
      Check(DeviceGetName(name.data(), name.size() - 1, device), "reading a GPU's name"));
  return name.data();
}

StatusOr<std::string> Driver::Uuid(CUdevice device) const {
  CUuuid uuid{};
  RETURN_IF_ERROR(Check(DeviceGetUuid(&uuid, device), "reading a GPU's UUID"));
  // No attribute tells a MIG instance, but its name does: "NVIDIA H100 80GB HBM3 MIG 1g.10gb".
  ASSIGN_OR_RETURN(const std::string name, Name(device));
  return (name.find(" MIG ") == std::string::npos ? "GPU-" : "MIG-") +
         FormatUuid(std::as_bytes(std::span(uuid.bytes)));
}

bool Driver::IsExclusive(CUdevice device) const {
  return ComputeModeOf(*this, device) == CU_COMPUTEMODE_EXCLUSIVE_PROCESS &&
         !UsesMps(*this, device);
}

StatusOr<CUcontext> Driver::RetainContext(CUdevice device) const {
  CUcontext context = nullptr;
  Status status = Check(DevicePrimaryCtxRetain(&context, device), "creating a context");
  if (status.ok()) return context;
  if (ComputeModeOf(*this, device) == CU_COMPUTEMODE_PROHIBITED) {
    return Annotate(status, "its compute mode prohibits all contexts");
  }
  if (ReasonOf(status) != Reason::kDeviceError || !IsExclusive(device)) return status;
  return Annotate(status, "it is in exclusive compute mode, and another process has its context");
}

}  // namespace gpumemd::cuda
