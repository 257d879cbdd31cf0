#include "server/device/cpu/private_block.h"

#include <sys/mman.h>

#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<std::unique_ptr<Block>> PrivateBlock::Create(std::uint64_t size) {
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return SystemError("allocating host memory");
  // The first keeps a fork from moving pages that a GPU is using. The others are for speed.
  for (const int advice : {MADV_DONTFORK, MADV_HUGEPAGE, MADV_POPULATE_WRITE}) {
    ::madvise(data, size, advice);
  }
  return std::unique_ptr<Block>(new PrivateBlock(size, static_cast<std::byte*>(data)));
}

PrivateBlock::~PrivateBlock() { ::munmap(host_data(), size()); }

}  // namespace gpumemd::server
