#pragma once

#include <memory>

#include "common/base/unique_fd.h"
#include "server/device/cpu/host_memory_limiter.h"
#include "server/device/device.h"

namespace gpumemd::server {

// Host memory in a size-sealed memfd. It is committed when made, so that running out is an error
// then and not a fault later.
class HostBlock final : public Block {
 public:
  static absl::StatusOr<std::unique_ptr<Block>> Create(std::uint64_t size,
                                                       HostMemoryLimiter& limiter,
                                                       const Filler& fill);
  static absl::StatusOr<std::unique_ptr<Block>> Import(UniqueFd file, std::uint64_t size);

  ~HostBlock() override;

  absl::StatusOr<UniqueFd> Export(bool writable) const override;

 private:
  HostBlock(UniqueFd file, std::byte* data, std::uint64_t size)
      : Block(size, data), file_(std::move(file)) {}

  absl::Status Commit(HostMemoryLimiter& limiter, const Filler& fill);

  UniqueFd file_;
};

}  // namespace gpumemd::server
