// Typed, strided views of buffers, and copies between them that stay on the daemon's devices.
//
// A negative axis or index counts from the end. Copies go on the default streams, and return when
// queued. A dtype narrower than a byte can be cut and copied only where the result is contiguous
// and fills whole bytes.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gpumemd/buffer.h"
#include "gpumemd/tensor_layout.h"

namespace gpumemd {

class Client;
class ShardedTensor;

// Python's start:stop:step. Bounds beyond the axis are clipped, and a missing one means its end.
struct SliceOptions {
  std::optional<std::int64_t> start = {};
  std::optional<std::int64_t> stop = {};
  std::int64_t step = 1;
};

struct Tensor {
  // All of `buffer` as one-dimensional U8.
  static Tensor Bytes(const Buffer& buffer);
  // Zeroed and row-major.
  static absl::StatusOr<Tensor> Allocate(const Client& client, Dtype dtype,
                                         std::vector<std::int64_t> shape,
                                         const AllocateOptions& options = {});

  // Views of the same memory. They make no call.
  absl::StatusOr<Tensor> Slice(int axis, const SliceOptions& options) const;
  // Without `axis`.
  absl::StatusOr<Tensor> Select(int axis, std::int64_t index) const;
  // Axis i of the result is axis `axes[i]` of this.
  absl::StatusOr<Tensor> Permute(const std::vector<int>& axes) const;

  // A row-major, writable copy. An empty device means the tensor's own.
  absl::StatusOr<Tensor> Clone(std::string_view device = {}) const;
  // This tensor if it is row-major, and otherwise a Clone.
  absl::StatusOr<Tensor> Contiguous() const;
  // Between any two devices and layouts. Dtype and shape must be equal, and the two must not
  // overlap.
  absl::Status CopyFrom(const Tensor& source) const;
  // Copies one block of `axis` to each device. Blocks have the extent divided by the number of
  // devices, rounded up, so the last ones may be short or empty. Each shard is row-major.
  absl::StatusOr<ShardedTensor> Shard(int axis, const std::vector<std::string>& devices) const;

  // These take exactly layout.size_bytes(), in row-major order, and return when complete. Only the
  // tensor's own elements travel; if they are scattered, through at most 64 MiB of scratch memory.
  absl::Status Upload(std::span<const std::byte> data, const Progress& progress = {}) const;
  absl::Status Download(std::span<std::byte> out, const Progress& progress = {}) const;
  absl::StatusOr<std::vector<std::byte>> Download() const;

  Buffer buffer;
  TensorLayout layout;
};

// A tensor that is cut along one axis into shards, each on any device.
class ShardedTensor {
 public:
  // Copies nothing. The shards, of one client, must agree in dtype and in all other extents.
  static absl::StatusOr<ShardedTensor> FromShards(std::vector<Tensor> shards, int axis);

  // A move copies, so that no ShardedTensor is ever empty.
  ShardedTensor(const ShardedTensor&) = default;
  ShardedTensor& operator=(const ShardedTensor&) = default;

  // Never negative.
  int axis() const { return axis_; }
  Dtype dtype() const { return shards_.front().layout.dtype(); }
  // Of the whole.
  const std::vector<std::int64_t>& shape() const { return shape_; }
  const std::vector<Tensor>& shards() const { return shards_; }

  // A row-major copy of the whole. An empty device means the first shard's.
  absl::StatusOr<Tensor> Gather(std::string_view device = {}) const;
  // As Tensor::Shard, from shards to shards: the whole is never in one place.
  absl::StatusOr<ShardedTensor> Reshard(int axis, const std::vector<std::string>& devices) const;
  // As Tensor::CopyFrom. The two may be cut differently.
  absl::Status CopyFrom(const ShardedTensor& source) const;

 private:
  ShardedTensor(int axis, std::vector<std::int64_t> shape, std::vector<Tensor> shards)
      : axis_(axis), shape_(std::move(shape)), shards_(std::move(shards)) {}

  int axis_;
  std::vector<std::int64_t> shape_;
  std::vector<Tensor> shards_;
};

}  // namespace gpumemd
