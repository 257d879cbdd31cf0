// The two kinds of memory that a GPU's streams can use.

#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "common/cuda/virtual_memory.h"
#include "server/device/cuda/context.h"
#include "server/device/device.h"

namespace gpumemd::server {

// Memory on a GPU.
class CudaBlock final : public Block {
 public:
  static absl::StatusOr<std::unique_ptr<Block>> Create(std::shared_ptr<CudaContext> context,
                                                       std::uint64_t size,
                                                       cuda::MemoryFeatures features);
  static absl::StatusOr<std::unique_ptr<Block>> Import(std::shared_ptr<CudaContext> context,
                                                       UniqueFd descriptor, std::uint64_t size);

  std::byte* data() const { return range_->data(); }
  absl::StatusOr<UniqueFd> Export(bool writable) const override;

  // Lets `device` read and write the block; false if it cannot. Thread-safe.
  bool GrantTo(CUdevice device);

 private:
  CudaBlock(std::shared_ptr<CudaContext> context, std::uint64_t size)
      : Block(size), context_(std::move(context)) {}

  absl::Status Map(absl::StatusOr<std::unique_ptr<cuda::PhysicalMemory>> memory);

  const std::shared_ptr<CudaContext> context_;
  std::unique_ptr<cuda::PhysicalMemory> memory_;
  std::unique_ptr<cuda::AddressRange> range_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::vector<CUdevice> peers_;
  // Kept from the first export on: making one, and closing its last copy, each take a millisecond.
  // Memory that was imported cannot be exported again, so it has this from the start.
  mutable UniqueFd descriptor_;
};

// A host block that is page-locked for all GPUs.
class PinnedBlock final : public Block {
 public:
  static absl::StatusOr<std::unique_ptr<Block>> Create(std::shared_ptr<CudaContext> context,
                                                       std::unique_ptr<Block> host);
  ~PinnedBlock() override;

  absl::StatusOr<UniqueFd> Export(bool writable) const override { return host_->Export(writable); }

 private:
  PinnedBlock(std::shared_ptr<CudaContext> context, std::unique_ptr<Block> host)
      : Block(host->size(), host->host_data()),
        context_(std::move(context)),
        host_(std::move(host)) {}

  const std::shared_ptr<CudaContext> context_;
  const std::unique_ptr<Block> host_;
};

// The block is one of those two, or null.
inline CUdeviceptr DevicePointer(BlockAddress address) {
  const bool on_gpu = address.block != nullptr && !address.block->on_host();
  return cuda::ToDevicePointer(on_gpu ? static_cast<const CudaBlock*>(address.block)->data() +
                                            address.offset
                                      : address.host());
}

}  // namespace gpumemd::server
