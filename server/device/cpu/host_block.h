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

  HostBlock(const HostBlock&) = delete;
  HostBlock& operator=(const HostBlock&) = delete;
  ~HostBlock() override;

  std::byte* data() const override { return data_; }
  std::uint64_t size() const override { return size_; }
  bool on_host() const override { return true; }
  absl::StatusOr<UniqueFd> Export(bool writable) const override;

 private:
  HostBlock(UniqueFd file, std::byte* data, std::uint64_t size)
      : file_(std::move(file)), data_(data), size_(size) {}

  absl::Status Commit(HostMemoryLimiter& limiter, const Filler& fill);

  UniqueFd file_;
  std::byte* data_;
  std::uint64_t size_;
};

}  // namespace gpumemd::server
