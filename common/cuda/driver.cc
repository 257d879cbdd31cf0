#include "common/cuda/driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "common/status.h"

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

template <typename Function>
absl::Status Resolve(GetProcAddress lookup, const char* name, int version, Function& function) {
  void* address = nullptr;
  // An unknown name gives success and a null pointer.
  if (lookup(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM) != CUDA_SUCCESS ||
      address == nullptr) {
    return Error(Reason::kUnsupported, "the CUDA driver is too old: it lacks {}", name);
  }
  function = reinterpret_cast<Function>(address);
  return absl::OkStatus();
}

absl::StatusOr<Driver> LoadOnce() {
  // Never closed: the driver's threads run until the process ends.
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return Error(Reason::kUnsupported, "the CUDA driver cannot be loaded: {}", ::dlerror());
  }
  const auto lookup = reinterpret_cast<GetProcAddress>(::dlsym(library, "cuGetProcAddress"));
  if (lookup == nullptr) {
    return Error(Reason::kUnsupported, "the CUDA driver is too old: it lacks cuGetProcAddress");
  }
  Driver driver;
  absl::Status status;
#define GPUMEMD_RESOLVE(name, version) \
  status.Update(Resolve(lookup, "cu" #name, version, driver.name));
  GPUMEMD_CUDA_FUNCTIONS(GPUMEMD_RESOLVE)
#undef GPUMEMD_RESOLVE
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(driver.Check(driver.Init(0), "starting the CUDA driver"));
  return driver;
}

}  // namespace

absl::StatusOr<const Driver*> Driver::Load() {
  static const auto& driver = *new absl::StatusOr<Driver>(LoadOnce());
  RETURN_IF_ERROR(driver);
  return &*driver;
}

absl::Status Driver::Check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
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

absl::StatusOr<std::string> Driver::Uuid(CUdevice device) const {
  CUuuid uuid{};
  RETURN_IF_ERROR(Check(DeviceGetUuid(&uuid, device), "reading a GPU's UUID"));
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

}  // namespace gpumemd::cuda
