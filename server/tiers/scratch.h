#pragma once

#include <memory>

#include "server/memory/block_pool.h"

namespace gpumemd::server {

// Memory of a GPU for its kernels, which is charged to no tenant. An allocation that needs the room
// waits for it, so it is never held while waiting for anything but the GPU.
class Scratch {
 public:
  // Null if the pool's device has no kernels, or no room.
  static absl::StatusOr<std::unique_ptr<Scratch>> Take(std::shared_ptr<BlockPool> pool,
                                                       std::uint64_t size);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  BlockAddress address() const { return {block_.get()}; }
  std::uint64_t size() const { return block_->size(); }

 private:
  Scratch(std::shared_ptr<BlockPool> pool, std::unique_ptr<Block> block)
      : pool_(std::move(pool)), block_(std::move(block)), free_id_(pool_->BeginFree()) {}

  const std::shared_ptr<BlockPool> pool_;
  std::unique_ptr<Block> block_;
  const std::uint64_t free_id_;
};

}  // namespace gpumemd::server
