#include "server/tiers/scratch.h"

#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<std::unique_ptr<Scratch>> Scratch::Take(std::shared_ptr<BlockPool> pool,
                                                       std::uint64_t size) {
  if (!pool->device().has_packing_kernels()) return nullptr;
  auto taken = pool->Take(size, {}, Uninterrupted);
  if (ReasonOf(taken.status()) == Reason::kOutOfMemory) return nullptr;
  RETURN_IF_ERROR(taken);
  return std::unique_ptr<Scratch>(new Scratch(std::move(pool), std::move(taken->block)));
}

Scratch::~Scratch() {
  pool_->Return(std::move(block_), {}, /*exported=*/false);
  pool_->EndFree(free_id_);
}

}  // namespace gpumemd::server
