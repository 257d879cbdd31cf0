#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "gpumemd/tensor.h"

namespace gpumemd::internal {

// A Tensor or a ShardedTensor, seen as shards that are joined along `axis`. With one shard the axis
// means nothing. It must not outlive what it views.
struct ShardView {
  static ShardView Of(const Tensor& tensor) { return {{&tensor, 1}, 0, tensor.layout.shape()}; }
  static ShardView Of(const ShardedTensor& tensor) {
    return {tensor.shards(), tensor.axis(), tensor.shape()};
  }

  Dtype dtype() const { return shards.front().layout.dtype(); }

  std::span<const Tensor> shards;
  int axis;
  const std::vector<std::int64_t>& shape;  // Of the whole.
};

// Queues the copy on the default streams: as one plan if a CopyLayout can describe both sides, and
// otherwise as one for each pair of shards that meet.
absl::Status Copy(const ShardView& destination, const ShardView& source);

// A row-major copy. An empty device means the first shard's.
absl::StatusOr<Tensor> Gather(const ShardView& source, std::string_view device);

}  // namespace gpumemd::internal
