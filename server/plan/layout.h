#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "gpumemd/copy_layout.h"
#include "server/memory/pools.h"
#include "server/plan/overlap.h"

namespace gpumemd::server {

// A Mode with its strides in bytes. One that is not cut into blocks is a single block.
struct BlockedMode {
  static BlockedMode Plain(std::int64_t extent, std::int64_t stride) {
    return {.extent = extent, .stride = stride, .block_size = extent};
  }

  bool plain() const { return block_size == extent; }
  std::int64_t OffsetOf(std::int64_t index) const {
    return origin + (index / block_size / shard_count * block_stride) +
           (index % block_size * stride);
  }
  // What the index adds to the number of its shard in the grid.
  std::int64_t CellOf(std::int64_t index) const {
    return index / block_size % shard_count * cell_stride;
  }

  std::int64_t extent;
  std::int64_t stride;
  std::int64_t block_size;
  std::int64_t block_stride = 0;
  std::int64_t shard_count = 1;
  std::int64_t cell_stride = 1;
  // The offset of index 0, which is 0 in a Layout.
  std::int64_t origin = 0;
};

// A CopyLayout that is well formed, and whose offsets and sizes are far from overflowing.
class Layout {
 public:
  static constexpr std::size_t kMaxModes = 64;

  // The bytes from `begin` up to `end`, counted from the element with all indices zero.
  struct Bounds {
    std::int64_t begin;
    std::int64_t end;
  };

  // `name` is "source" or "destination", for messages, and must be a constant.
  static absl::StatusOr<Layout> Create(const CopyLayout& layout, std::string_view name,
                                       const Pools& pools, std::uint64_t max_shards);

  std::string_view name() const { return name_; }
  std::int64_t element_bytes() const { return element_bytes_; }
  // Of one replica.
  std::int64_t bytes() const { return bytes_; }
  // None if the tensor is empty.
  const std::vector<BlockedMode>& modes() const { return modes_; }
  // By shard.
  const std::vector<Device*>& devices() const { return devices_; }
  // The shards of one replica.
  std::size_t cells() const { return cells_; }
  std::size_t replicas() const { return devices_.size() / cells_; }

  // Nothing for a shard without elements.
  std::optional<Bounds> BoundsOf(std::size_t shard) const;
  // The elements of a shard that has some, moved by `origin`. Short blocks make it several boxes;
  // with more than a search can handle, the result is empty.
  Region RegionOf(std::size_t shard, std::int64_t origin) const;

 private:
  Layout() = default;

  std::string_view name_;
  std::int64_t element_bytes_ = 0;
  std::int64_t bytes_ = 0;
  std::vector<BlockedMode> modes_;
  std::vector<Device*> devices_;
  std::size_t cells_ = 1;
};

}  // namespace gpumemd::server
