#include "server/device/cuda/block.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<std::unique_ptr<Block>> CudaBlock::Create(std::shared_ptr<CudaContext> context,
                                                         std::uint64_t size,
                                                         cuda::MemoryFeatures features) {
  std::unique_ptr<CudaBlock> block(new CudaBlock(std::move(context), size));
  CudaContext& own = *block->context_;
  RETURN_IF_ERROR(own.Observe(
      block->Map(cuda::PhysicalMemory::Create(own.driver(), own.device(), size, features))));
  return block;
}

absl::StatusOr<std::unique_ptr<Block>> CudaBlock::Import(std::shared_ptr<CudaContext> context,
                                                         UniqueFd descriptor, std::uint64_t size) {
  std::unique_ptr<CudaBlock> block(new CudaBlock(std::move(context), size));
  CudaContext& own = *block->context_;
  RETURN_IF_ERROR(
      own.Observe(block->Map(cuda::PhysicalMemory::Import(own.driver(), descriptor.get()))));
  block->descriptor_ = std::move(descriptor);
  return block;
}

absl::Status CudaBlock::Map(absl::StatusOr<std::unique_ptr<cuda::PhysicalMemory>> memory) {
  ASSIGN_OR_RETURN(memory_, std::move(memory));
  ASSIGN_OR_RETURN(range_, cuda::AddressRange::Reserve(context_->driver(), size()));
  RETURN_IF_ERROR(range_->Map(*memory_));
  return range_->Grant(context_->device(), /*writable=*/true);
}

absl::StatusOr<UniqueFd> CudaBlock::Export(bool /*writable*/) const {
  const std::lock_guard lock(mutex_);
  if (!descriptor_) {
    auto exported = memory_->Export();
    RETURN_IF_ERROR(context_->Observe(exported.status()));
    descriptor_ = *std::move(exported);
  }
  UniqueFd copy = DuplicateFd(descriptor_.get());
  if (!copy) return SystemError("exporting GPU memory");
  return copy;
}

bool CudaBlock::GrantTo(CUdevice device) {
  if (device == context_->device()) return true;
  const std::lock_guard lock(mutex_);
  if (std::ranges::find(peers_, device) != peers_.end()) return true;
  int can_access = 0;
  context_->driver().DeviceCanAccessPeer(&can_access, device, context_->device());
  if (can_access == 0 || !context_->Observe(range_->Grant(device, /*writable=*/true)).ok()) {
    return false;
  }
  peers_.push_back(device);
  return true;
}

absl::StatusOr<std::unique_ptr<Block>> PinnedBlock::Create(std::shared_ptr<CudaContext> context,
                                                           std::unique_ptr<Block> host) {
  absl::Status status = context->Call("page-locking", [&](const cuda::Driver& driver) {
    return driver.MemHostRegister(host->host_data(), host->size(), CU_MEMHOSTREGISTER_PORTABLE);
  });
  if (status.ok()) {
    return std::unique_ptr<Block>(new PinnedBlock(std::move(context), std::move(host)));
  }
  if (ReasonOf(status) == Reason::kDeviceLost) return status;
  return Error(Reason::kPinningRefused,
               "cannot pin {} of host memory: {}; the host may be short of memory, or the daemon's "
               "memlock limit too low",
               FormatSize(host->size()), MessageOf(status));
}

PinnedBlock::~PinnedBlock() {
  const auto unpin = [this](const cuda::Driver& driver) {
    return driver.MemHostUnregister(host_data());
  };
  context_->Call("unpinning host memory", unpin).IgnoreError();
}

}  // namespace gpumemd::server
