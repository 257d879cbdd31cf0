#include <algorithm>

#include "client/cpp/objects/reference.h"
#include "client/cpp/tensor/axis.h"
#include "client/cpp/tensor/copy.h"

namespace gpumemd {
namespace {

using internal::ShardView;

absl::StatusOr<ShardedTensor> Scatter(const ShardView& source, int axis,
                                      const std::vector<std::string>& devices) {
  ASSIGN_OR_RETURN(axis, internal::ResolveAxis(axis, source.shape.size()));
  if (devices.empty()) return Error(Reason::kInvalidArgument, "sharding needs at least one device");
  const Client client = internal::ClientOf(source.shards.front().buffer);
  std::int64_t left = source.shape[axis];
  const std::int64_t block = (left + std::ssize(devices) - 1) / std::ssize(devices);
  std::vector<Tensor> shards;
  for (const std::string& device : devices) {
    std::vector<std::int64_t> shape = source.shape;
    shape[axis] = std::min(block, left);
    left -= shape[axis];
    ASSIGN_OR_RETURN(Tensor shard,
                     Tensor::Allocate(client, source.dtype(), std::move(shape), {device}));
    shards.push_back(std::move(shard));
  }
  ASSIGN_OR_RETURN(ShardedTensor sharded, ShardedTensor::FromShards(std::move(shards), axis));
  RETURN_IF_ERROR(Copy(ShardView::Of(sharded), source));
  return sharded;
}

}  // namespace

absl::StatusOr<ShardedTensor> Tensor::Shard(int axis,
                                            const std::vector<std::string>& devices) const {
  return Scatter(ShardView::Of(*this), axis, devices);
}

absl::StatusOr<ShardedTensor> ShardedTensor::FromShards(std::vector<Tensor> shards, int axis) {
  if (shards.empty()) return Error(Reason::kInvalidArgument, "expected at least one shard");
  const TensorLayout& first = shards.front().layout;
  ASSIGN_OR_RETURN(axis, internal::ResolveAxis(axis, first.shape().size()));
  std::vector<std::int64_t> shape = first.shape();
  for (std::size_t i = 1; i < shards.size(); ++i) {
    const TensorLayout& layout = shards[i].layout;
    std::vector<std::int64_t> others = layout.shape();
    if (others.size() == shape.size()) others[axis] = shape[axis];
    if (layout.dtype() != first.dtype() || others != shape) {
      return Error(Reason::kInvalidArgument,
                   "shard {} is {} [{}], which does not continue {} [{}] along axis {}", i,
                   DtypeName(layout.dtype()), Join(layout.shape()), DtypeName(first.dtype()),
                   Join(first.shape()), axis);
    }
    shape[axis] += layout.shape()[axis];
    RETURN_IF_ERROR(TensorLayout::Make(first.dtype(), shape));  // Refuses one that is too large.
  }
  return ShardedTensor(axis, std::move(shape), std::move(shards));
}

absl::StatusOr<Tensor> ShardedTensor::Gather(std::string_view device) const {
  return internal::Gather(ShardView::Of(*this), device);
}

absl::StatusOr<ShardedTensor> ShardedTensor::Reshard(
    int axis, const std::vector<std::string>& devices) const {
  return Scatter(ShardView::Of(*this), axis, devices);
}

absl::Status ShardedTensor::CopyFrom(const ShardedTensor& source) const {
  return Copy(ShardView::Of(*this), ShardView::Of(source));
}

}  // namespace gpumemd
