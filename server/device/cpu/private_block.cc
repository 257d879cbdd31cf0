#include "server/device/cpu/private_block.h"

#include <sys/mman.h>

#include <cstring>

#include "common/status.h"
#include "server/device/cpu/host_memory_limiter.h"

namespace gpumemd::server {

absl::StatusOr<std::unique_ptr<Block>> PrivateBlock::Create(std::uint64_t size) {
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return SystemError("allocating host memory");
  std::unique_ptr<Block> block(new PrivateBlock(size, static_cast<std::byte*>(data)));
  ::madvise(data, size, MADV_DONTFORK);  // A fork would move pages that a GPU is using.
  ::madvise(data, size, MADV_HUGEPAGE);
  const auto commit = [&block](std::uint64_t offset, std::uint64_t length) {
    std::memset(block->host_data() + offset, 0, length);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(HostMemoryLimiter().Commit(size, commit));
  return block;
}

PrivateBlock::~PrivateBlock() { ::munmap(host_data(), size()); }

}  // namespace gpumemd::server
