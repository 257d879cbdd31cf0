#include "server/device/cuda/completion_flags.h"

namespace gpumemd::server {

std::unique_ptr<CompletionFlags> CompletionFlags::Create(const cuda::Driver& driver) {
  auto words = std::make_unique<Words>();
  void* const data = words.get();
  constexpr unsigned kFlags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  if (driver.MemHostRegister(data, sizeof(Words), kFlags) != CUDA_SUCCESS) return nullptr;
  std::unique_ptr<CompletionFlags> flags(new CompletionFlags(driver, std::move(words)));
  if (driver.MemHostGetDevicePointer(&flags->address_, data, 0) != CUDA_SUCCESS) return nullptr;
  return flags;
}

std::optional<CompletionFlags::Flag> CompletionFlags::Queue(CUstream stream) {
  const std::uint32_t value = ++last_value_;
  const std::uint32_t index = value % kCount;
  const Flag flag((*words_)[index], value);
  // Once the values have wrapped, the word may have this one from before.
  if (flag.raised()) return std::nullopt;
  const CUresult result =
      driver_.StreamWriteValue32(stream, address_ + (index * sizeof value), value, 0);
  return result == CUDA_SUCCESS ? std::optional(flag) : std::nullopt;
}

}  // namespace gpumemd::server
