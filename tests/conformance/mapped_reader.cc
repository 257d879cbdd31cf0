#include "tests/conformance/mapped_reader.h"

#include <cstdlib>

#include "common/cuda/virtual_memory.h"

namespace gpumemd {

MappedReader::~MappedReader() {
  for (const int device : cuda_devices_) {
    (*cuda::Driver::Load())->DevicePrimaryCtxRelease(device);
  }
}

ByteVector MappedReader::Read(const MappedTensor& tensor, std::size_t size) {
  if (!tensor.cuda_device) return {tensor.data, tensor.data + size};
  const cuda::Driver& cuda = *Must(cuda::Driver::Load());
  const auto check = [&cuda](CUresult result) { EXPECT_OK(cuda.Check(result, "reading")); };
  CUcontext context = nullptr;
  check(cuda.DevicePrimaryCtxRetain(&context, *tensor.cuda_device));
  if (!cuda_devices_.insert(*tensor.cuda_device).second) {
    check(cuda.DevicePrimaryCtxRelease(*tensor.cuda_device));
  }
  const cuda::ScopedContext scope(cuda, context);

  constexpr std::size_t kPage = 4096;
  const std::unique_ptr<std::byte, decltype(&std::free)> host(
      static_cast<std::byte*>(std::aligned_alloc(kPage, RoundUp(size, kPage))), std::free);
  CUstream stream = nullptr;
  check(cuda.MemHostRegister(host.get(), RoundUp(size, kPage), CU_MEMHOSTREGISTER_PORTABLE));
  check(cuda.StreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  check(cuda.MemcpyAsync(cuda::ToDevicePointer(host.get()), cuda::ToDevicePointer(tensor.data),
                         size, stream));
  check(cuda.StreamSynchronize(stream));
  check(cuda.MemHostUnregister(host.get()));
  check(cuda.StreamDestroy(stream));
  return {host.get(), host.get() + size};
}

}  // namespace gpumemd
