#pragma once

#include <memory>
#include <vector>

#include "server/memory/storage.h"

namespace gpumemd::server {

// How a bundle's buffers lie in blocks, without the memory. It is all that a worker's addresses
// depend on, so a bundle that wakes gets the same again.
struct Footprint {
  struct Block {
    std::shared_ptr<BlockPool> pool;
    std::uint64_t size = 0;
  };

  struct Storage {
    std::shared_ptr<BlockPool> pool;
    std::uint64_t block = 0;  // Meaningless if the size is 0.
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };

  struct Buffer {
    std::uint64_t storage = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };

  // Storage that a move leaves behind counts as being in a block of its own. So no move changes the
  // blocks' numbers, or where a byte is in its block, and copies stay valid.
  static Footprint Of(const std::vector<View>& views, const std::vector<bool>& movable);

  // The buffers, as sealed storage in `memory`, which has an allocation of each whole block.
  std::vector<View> Place(const std::vector<std::shared_ptr<Allocation>>& memory,
                          const std::string& tenant) const;
  // The inverse: an allocation in each block, from the buffers that this is the footprint of.
  std::vector<std::shared_ptr<Allocation>> BlocksOf(const std::vector<View>& views) const;

  std::uint64_t BytesIn(const BlockPool& pool) const;
  bool on_gpu() const;

  std::vector<Block> blocks;
  std::vector<Storage> storages;
  std::vector<Buffer> buffers;
};

}  // namespace gpumemd::server
