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

// A buffer and a layout. It is a plain value: copies share the buffer's memory.
struct Tensor {
  // Views all of `buffer` as a one-dimensional tensor of Dtype::kU8.
  static Tensor Bytes(const Buffer& buffer);
  // Allocates a zeroed, row-major tensor.
  static absl::StatusOr<Tensor> Allocate(const Client& client, Dtype dtype,
                                         std::vector<std::int64_t> shape,
                                         const AllocateOptions& options = {});

  // Returns a view of part of `axis`. Slice, Select and Permute make no call to the daemon.
  absl::StatusOr<Tensor> Slice(int axis, const SliceOptions& options) const;
  // Returns the view at `index` along `axis`, which the result lacks.
  absl::StatusOr<Tensor> Select(int axis, std::int64_t index) const;
  // Returns a view whose axis i is axis `axes[i]` of this tensor.
  absl::StatusOr<Tensor> Permute(const std::vector<int>& axes) const;

  // A row-major, writable copy. An empty device means the tensor's own.
  absl::StatusOr<Tensor> Clone(std::string_view device = {}) const;
  // This tensor if it is row-major, and otherwise a Clone.
  absl::StatusOr<Tensor> Contiguous() const;
  // Copies `source` into this view, between any two devices and layouts. Dtype and shape must be
  // equal, and the two must not overlap. A strided copy makes a CopyPlan each time; make your own
  // to repeat one.
  absl::Status CopyFrom(const Tensor& source) const;
  // Copies one block of `axis` to each device. Blocks have the extent divided by the number of
  // devices, rounded up, so the last ones may be short or empty. Each shard is row-major.
  absl::StatusOr<ShardedTensor> Shard(int axis, const std::vector<std::string>& devices) const;

  // Upload and Download take exactly layout.size_bytes(), in row-major order, and return when
  // complete. Only the view's own elements travel. If it is not contiguous, they pass through at
  // most 64 MiB of scratch memory in the daemon.
  absl::Status Upload(std::span<const std::byte> data, const Progress& progress = {}) const;
  absl::Status Download(std::span<std::byte> out, const Progress& progress = {}) const;
  absl::StatusOr<std::vector<std::byte>> Download() const;

  Buffer buffer;
  TensorLayout layout;
};

// A tensor that is cut along one axis into shards, each on any device.
class ShardedTensor {
 public:
  // Joins existing tensors along `axis`, without copying. They must be of one client, and agree in
  // dtype and in all other extents.
  static absl::StatusOr<ShardedTensor> FromShards(std::vector<Tensor> shards, int axis);

  // Moving copies, so a moved-from object stays valid.
  ShardedTensor(const ShardedTensor&) = default;
  ShardedTensor& operator=(const ShardedTensor&) = default;

  // The axis that is cut; never negative.
  int axis() const { return axis_; }
  Dtype dtype() const { return shards_.front().layout.dtype(); }
  // The shape of the whole tensor.
  const std::vector<std::int64_t>& shape() const { return shape_; }
  const std::vector<Tensor>& shards() const { return shards_; }

  // A row-major copy of the whole. An empty device means the first shard's.
  absl::StatusOr<Tensor> Gather(std::string_view device = {}) const;
  // Copies into new shards, cut as by Tensor::Shard. The whole tensor is never on one device.
  absl::StatusOr<ShardedTensor> Reshard(int axis, const std::vector<std::string>& devices) const;
  // Copies `source`, which may be cut differently. Dtype and shape must be equal.
  absl::Status CopyFrom(const ShardedTensor& source) const;

 private:
  ShardedTensor(int axis, std::vector<std::int64_t> shape, std::vector<Tensor> shards)
      : axis_(axis), shape_(std::move(shape)), shards_(std::move(shards)) {}

  int axis_;
  std::vector<std::int64_t> shape_;
  std::vector<Tensor> shards_;
};

}  // namespace gpumemd
