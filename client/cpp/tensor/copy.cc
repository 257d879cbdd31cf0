#include "client/cpp/tensor/copy.h"

#include <algorithm>

#include "client/cpp/objects/batch_runner.h"
#include "client/cpp/objects/reference.h"
#include "client/cpp/transfer/multi_call_write.h"

namespace gpumemd {
namespace internal {
namespace {

bool IsEmpty(const Tensor& tensor) { return tensor.layout.size_bytes() == 0; }

// Whether a CopyLayout can describe it: equal blocks with equal strides, the last perhaps short.
bool IsRegular(const ShardView& tensor) {
  const TensorLayout& first = tensor.shards.front().layout;
  if (DtypeBits(first.dtype()) % 8 != 0) return false;
  const auto rest = tensor.shards.subspan(1);
  return tensor.shards.size() <= ConnectionOf(tensor.shards.front())->info().limits.plan_shards &&
         std::ranges::all_of(rest, [&](const Tensor& shard) {
           const std::int64_t spare =
               first.shape()[tensor.axis] - shard.layout.shape()[tensor.axis];
           return !IsEmpty(shard) && shard.layout.strides() == first.strides() &&
                  (spare == 0 || (spare > 0 && &shard == &rest.back()));
         });
}

CopyLayout LayoutOf(const ShardView& tensor) {
  const TensorLayout& first = tensor.shards.front().layout;
  CopyLayout layout{.element_bytes = static_cast<std::uint32_t>(DtypeBits(first.dtype()) / 8)};
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    layout.modes.push_back({tensor.shape[axis], first.strides()[axis]});
  }
  for (const Tensor& shard : tensor.shards) layout.devices.push_back(shard.buffer.device());
  if (tensor.shards.size() > 1) {
    Mode& cut = layout.modes[tensor.axis];
    cut.shard_count = tensor.shards.size();
    cut.block_size = first.shape()[tensor.axis];
    cut.block_stride = cut.block_size * cut.stride;
  }
  return layout;
}

std::vector<ShardOperand> OperandsOf(const ShardView& tensor) {
  std::vector<ShardOperand> operands;
  for (const Tensor& shard : tensor.shards) {
    operands.push_back({shard.buffer, shard.layout.offset_bytes()});
  }
  return operands;
}

// Both are regular.
absl::Status RunPlan(const ShardView& destination, const ShardView& source) {
  for (const Tensor& shard : source.shards) RETURN_IF_ERROR(CheckUsable(shard.buffer));
  const auto run = [&](const CopySpec& spec) {
    Batch batch;
    const Planned<CopyPlan> plan = batch.CreateCopyPlan(spec);
    batch.RunCopyPlan(plan, OperandsOf(destination), OperandsOf(source));
    batch.Release(plan);
    return RunAsOneCall(ConnectionOf(destination.shards.front()), batch).status();
  };
  CopySpec spec{.destination = LayoutOf(destination), .source = LayoutOf(source)};
  absl::Status status = run(spec);
  if (ReasonOf(status) != Reason::kInvalidArgument) return status;

  // The source may have been moved since its device was last heard of.
  for (const Tensor& shard : source.shards) RETURN_IF_ERROR(shard.buffer.Describe());
  const CopyLayout before = std::exchange(spec.source, LayoutOf(source));
  return spec.source.devices == before.devices ? status : run(spec);
}

absl::Status CopyOne(const Tensor& destination, const Tensor& source) {
  if (!destination.layout.contiguous() || !source.layout.contiguous()) {
    return RunPlan(ShardView::Of(destination), ShardView::Of(source));
  }
  return destination.buffer.CopyFrom(source.buffer, {.offset = destination.layout.offset_bytes(),
                                                     .source_offset = source.layout.offset_bytes(),
                                                     .size = source.layout.size_bytes()});
}

// A shard, and the indices of its first element in the whole.
struct Placed {
  const Tensor* shard;
  std::vector<std::int64_t> origin;
};

std::vector<Placed> Place(const ShardView& tensor) {
  std::vector<Placed> placed;
  std::vector<std::int64_t> origin(tensor.shape.size());
  for (const Tensor& shard : tensor.shards) {
    placed.push_back({&shard, origin});
    origin[tensor.axis] += shard.layout.shape()[tensor.axis];
  }
  return placed;
}

// The elements of `part` that `other` covers too.
absl::StatusOr<Tensor> Overlap(const Placed& part, const Placed& other) {
  Tensor overlap = *part.shard;
  for (std::size_t axis = 0; axis < part.origin.size(); ++axis) {
    const std::int64_t start = other.origin[axis] - part.origin[axis];
    const std::int64_t stop = start + other.shard->layout.shape()[axis];
    ASSIGN_OR_RETURN(overlap,
                     overlap.Slice(static_cast<int>(axis), {std::max<std::int64_t>(start, 0),
                                                            std::max<std::int64_t>(stop, 0)}));
  }
  return overlap;
}

absl::Status CopyPairwise(const ShardView& destination, const ShardView& source) {
  MultiCallWrite write(*ConnectionOf(destination.shards.front()));
  RETURN_IF_ERROR(write.Begin(destination.shards));
  const std::vector<Placed> sources = Place(source);
  for (const Placed& to : Place(destination)) {
    for (const Placed& from : sources) {
      ASSIGN_OR_RETURN(const Tensor written, Overlap(to, from));
      if (IsEmpty(written)) continue;
      ASSIGN_OR_RETURN(const Tensor read, Overlap(from, to));
      RETURN_IF_ERROR(CopyOne(written, read));
    }
  }
  return write.End();
}

}  // namespace

absl::Status Copy(const ShardView& destination, const ShardView& source) {
  if (destination.dtype() != source.dtype() || destination.shape != source.shape) {
    return Error(Reason::kInvalidArgument, "expected a source of {} [{}], found {} [{}]",
                 DtypeName(destination.dtype()), Join(destination.shape), DtypeName(source.dtype()),
                 Join(source.shape));
  }
  if (std::ranges::all_of(source.shards, IsEmpty)) return absl::OkStatus();
  if (destination.shards.size() == 1 && source.shards.size() == 1) {
    return CopyOne(destination.shards.front(), source.shards.front());
  }
  return IsRegular(destination) && IsRegular(source) ? RunPlan(destination, source)
                                                     : CopyPairwise(destination, source);
}

absl::StatusOr<Tensor> Gather(const ShardView& source, std::string_view device) {
  const Tensor& first = source.shards.front();
  if (device.empty()) RETURN_IF_ERROR(first.buffer.Describe());  // It may have been moved.
  ASSIGN_OR_RETURN(
      Tensor whole,
      Tensor::Allocate(ClientOf(first.buffer), source.dtype(), source.shape,
                       {device.empty() ? first.buffer.device() : std::string(device)}));
  RETURN_IF_ERROR(Copy(ShardView::Of(whole), source));
  return whole;
}

}  // namespace internal

using internal::ShardView;

absl::StatusOr<Tensor> Tensor::Allocate(const Client& client, Dtype dtype,
                                        std::vector<std::int64_t> shape,
                                        const AllocateOptions& options) {
  ASSIGN_OR_RETURN(TensorLayout packed, TensorLayout::Make(dtype, std::move(shape)));
  ASSIGN_OR_RETURN(const Buffer memory, client.Allocate(packed.size_bytes(), options));
  return Tensor{memory, std::move(packed)};
}

absl::StatusOr<Tensor> Tensor::Clone(std::string_view device) const {
  return internal::Gather(ShardView::Of(*this), device);
}

absl::StatusOr<Tensor> Tensor::Contiguous() const {
  if (layout.contiguous()) return *this;
  return Clone();
}

absl::Status Tensor::CopyFrom(const Tensor& source) const {
  return internal::Copy(ShardView::Of(*this), ShardView::Of(source));
}

}  // namespace gpumemd
