// The kernels' entry points, and what a `Block` is on a GPU.

#include "server/device/cuda/kernels/direct.h"
#include "server/device/cuda/kernels/packing.h"
#include "server/device/cuda/kernels/tiled.h"

// PTX always has cp.async: cmake/PortablePtx.cmake replaces it for the GPUs that lack it.
#if __CUDA_ARCH__ >= 800 || defined(GPUMEMD_PORTABLE_PTX)
#define GPUMEMD_ASYNC_COPY 1
#endif

namespace gpumemd::kernels {

extern __shared__ Chunk shared_chunks[];

struct GpuBlock {
  __device__ std::uint32_t index() const { return blockIdx.x; }

  template <typename Work>
  __device__ void EachThread(Work work) const {
    work(threadIdx.x);
  }
  __device__ void Synchronize() const { __syncthreads(); }
  __device__ std::uint32_t CountBits(std::uint32_t word) const { return __popc(word); }

  // Global memory, by address.
  template <typename T>
  __device__ T Load(std::uint64_t address) const {
    return *Global<T>(address);
  }
  template <typename T>
  __device__ void Store(std::uint64_t address, T value) const {
    *Global<T>(address) = value;
  }

  // Shared memory, by offset.
  template <typename T>
  __device__ T Get(std::uint32_t offset) const {
    return *Shared<T>(offset);
  }
  template <typename T>
  __device__ void Put(std::uint32_t offset, T value) const {
    *Shared<T>(offset) = value;
  }

  // Starts to copy a chunk from global to shared memory.
  __device__ void Fetch(std::uint32_t offset, std::uint64_t address) const {
#ifdef GPUMEMD_ASYNC_COPY
    const auto to = static_cast<std::uint32_t>(__cvta_generic_to_shared(Shared<Chunk>(offset)));
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(address));
#else
    Put(offset, Load<Chunk>(address));
#endif
  }
  __device__ void AwaitFetches() const {
#ifdef GPUMEMD_ASYNC_COPY
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  }

 private:
  template <typename T>
  static __device__ T* Global(std::uint64_t address) {
    return static_cast<T*>(__cvta_global_to_generic(address));
  }
  template <typename T>
  static __device__ T* Shared(std::uint32_t offset) {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(shared_chunks) + offset);
  }
};

// Older architectures, which CUDA 12 still builds for, copy the arguments instead.
#if __CUDA_ARCH__ >= 700
#define GPUMEMD_IN_PLACE __grid_constant__
#else
#define GPUMEMD_IN_PLACE
#endif

#define GPUMEMD_DEFINE_KERNEL(Kind, bytes, Word)                            \
  extern "C" __global__ void __launch_bounds__(kThreads)                    \
      Copy##Kind##bytes(const GPUMEMD_IN_PLACE Kind##Arguments arguments) { \
    GpuBlock block;                                                         \
    Copy##Kind<Word>(arguments, block);                                     \
  }
#define GPUMEMD_DEFINE_KERNELS(bytes, Word) \
  GPUMEMD_DEFINE_KERNEL(Direct, bytes, Word) GPUMEMD_DEFINE_KERNEL(Tiled, bytes, Word)
GPUMEMD_KERNEL_WORDS(GPUMEMD_DEFINE_KERNELS)

#define GPUMEMD_DEFINE_PACKING_KERNEL(name, function)         \
  extern "C" __global__ void __launch_bounds__(kThreads)      \
      name(const GPUMEMD_IN_PLACE packing::KernelCall call) { \
    GpuBlock block;                                           \
    function(call, block);                                    \
  }
GPUMEMD_PACKING_KERNELS(GPUMEMD_DEFINE_PACKING_KERNEL)

}  // namespace gpumemd::kernels
