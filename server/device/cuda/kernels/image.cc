#include "server/device/cuda/kernels/image.h"

#include "common/base/embed.h"

#ifdef GPUMEMD_ASYNC_PTX
GPUMEMD_EMBED(gpumemd_async_ptx, GPUMEMD_ASYNC_PTX);
GPUMEMD_EMBED(gpumemd_sync_ptx, GPUMEMD_SYNC_PTX);

const char* gpumemd::kernels::Ptx(std::uint32_t compute_capability_major) {
  return compute_capability_major >= 8 ? gpumemd_async_ptx : gpumemd_sync_ptx;
}
#else
const char* gpumemd::kernels::Ptx(std::uint32_t /*compute_capability_major*/) { return nullptr; }
#endif

#ifdef GPUMEMD_FATBIN
GPUMEMD_EMBED(gpumemd_fatbin, GPUMEMD_FATBIN);

const void* gpumemd::kernels::Fatbin() { return gpumemd_fatbin; }
#else
const void* gpumemd::kernels::Fatbin() { return nullptr; }
#endif
