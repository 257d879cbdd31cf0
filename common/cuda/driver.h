// The CUDA driver, loaded at run time so that one binary runs with and without it.

#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>
#include <string_view>

#include "common/base/status.h"

// Each function with the CUDA version of the signature that we call. The version matters: newer
// drivers have other signatures under the same names. All must exist in kOldestDriver.
#define GPUMEMD_CUDA_FUNCTIONS(F)           \
  F(Init, 2000)                             \
  F(DriverGetVersion, 2020)                 \
  F(GetErrorName, 6000)                     \
  F(GetErrorString, 6000)                   \
  F(DeviceGetCount, 2000)                   \
  F(DeviceGet, 2000)                        \
  F(DeviceGetName, 2000)                    \
  F(DeviceGetUuid, 11040)                   \
  F(DeviceGetAttribute, 2000)               \
  F(DeviceTotalMem, 3020)                   \
  F(DeviceCanAccessPeer, 4000)              \
  F(DevicePrimaryCtxRetain, 7000)           \
  F(DevicePrimaryCtxRelease, 11000)         \
  F(DevicePrimaryCtxGetState, 7000)         \
  F(CtxPushCurrent, 4000)                   \
  F(CtxPopCurrent, 4000)                    \
  F(CtxGetCurrent, 4000)                    \
  F(CtxSynchronize, 2000)                   \
  F(MemGetInfo, 3020)                       \
  F(MemGetAllocationGranularity, 10020)     \
  F(MemCreate, 10020)                       \
  F(MemRelease, 10020)                      \
  F(MemAddressReserve, 10020)               \
  F(MemAddressFree, 10020)                  \
  F(MemMap, 10020)                          \
  F(MemUnmap, 10020)                        \
  F(MemSetAccess, 10020)                    \
  F(MemExportToShareableHandle, 10020)      \
  F(MemImportFromShareableHandle, 10020)    \
  F(MemHostRegister, 6050)                  \
  F(MemHostGetDevicePointer, 3020)          \
  F(MemHostUnregister, 4000)                \
  F(MemcpyAsync, 4000)                      \
  F(Memcpy2DAsync, 3020)                    \
  F(MemsetD8Async, 3020)                    \
  F(MemsetD16Async, 3020)                   \
  F(MemsetD32Async, 3020)                   \
  F(ModuleLoadData, 2000)                   \
  F(ModuleUnload, 2000)                     \
  F(ModuleGetFunction, 2000)                \
  F(LaunchKernel, 4000)                     \
  F(StreamCreate, 2000)                     \
  F(ThreadExchangeStreamCaptureMode, 10010) \
  F(StreamDestroy, 4000)                    \
  F(StreamSynchronize, 2000)                \
  F(StreamWriteValue32, 11070)              \
  F(EventCreate, 2000)                      \
  F(EventDestroy, 4000)                     \
  F(EventRecord, 2000)                      \
  F(EventQuery, 2000)

namespace gpumemd::cuda {

// The oldest driver that is supported, for messages.
inline constexpr std::string_view kOldestDriver = "535 (CUDA 12.2)";

// CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which the headers and the driver of CUDA 12.2 lack.
inline constexpr int kMpsEnabledAttribute = 133;

// The driver's functions, named without their "cu". Immutable, and valid until the process ends.
struct Driver {
  // Loads libcuda.so.1 and initialises it, the first time. The error is kUnsupported if there is no
  // driver or it finds no GPU, and has another reason if the driver is there and fails.
  static StatusOr<const Driver*> Load();

  // Turns a result into a status: kOutOfMemory, kDeviceLost for an error that only a new process
  // recovers from, or kDeviceError.
  Status Check(CUresult result, std::string_view action) const;

  StatusOr<std::string> Name(CUdevice device) const;
  // As nvidia-smi prints it: after "GPU-", or after "MIG-" for a MIG instance.
  StatusOr<std::string> Uuid(CUdevice device) const;
  // Whether the compute mode lets only one process have a context, and MPS does not share that one.
  bool IsExclusive(CUdevice device) const;
  // Retains the primary context. The error names the compute mode if that is the cause.
  StatusOr<CUcontext> RetainContext(CUdevice device) const;

#define GPUMEMD_DECLARE(name, version) PFN_cu##name##_v##version name = nullptr;
  GPUMEMD_CUDA_FUNCTIONS(GPUMEMD_DECLARE)
#undef GPUMEMD_DECLARE
};

// Makes a context current on this thread, and puts the previous one back.
class ScopedContext {
 public:
  ScopedContext(const Driver& driver, CUcontext context)
      : driver_(driver), result_(driver.CtxPushCurrent(context)) {}
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
  ~ScopedContext() {
    CUcontext popped = nullptr;
    if (result_ == CUDA_SUCCESS) driver_.CtxPopCurrent(&popped);
  }

  CUresult result() const { return result_; }

 private:
  const Driver& driver_;
  CUresult result_;
};

}  // namespace gpumemd::cuda
