#include <algorithm>

#include "client/cpp/tensor/axis.h"
#include "gpumemd/tensor.h"

namespace gpumemd {
namespace {

using internal::ResolveAxis;
using Extents = std::vector<std::int64_t>;

// A view whose first element is `shift` elements from the tensor's.
absl::StatusOr<Tensor> ViewOf(const Tensor& tensor, Extents shape, Extents strides,
                              std::int64_t shift) {
  const Dtype dtype = tensor.layout.dtype();
  const std::int64_t bits = shift * DtypeBits(dtype);
  if (bits % 8 != 0) {
    return Error(Reason::kInvalidArgument, "a view of {} cannot start inside a byte, at element {}",
                 DtypeName(dtype), shift);
  }
  ASSIGN_OR_RETURN(TensorLayout layout,
                   TensorLayout::Make(dtype, std::move(shape), std::move(strides),
                                      tensor.layout.offset_bytes() + (bits / 8)));
  return Tensor{tensor.buffer, std::move(layout)};
}

// An empty tensor's strides reach nothing, so they may be too large to multiply.
std::int64_t StrideOf(const TensorLayout& layout, int axis) {
  return layout.size_bytes() == 0 ? 0 : layout.strides()[axis];
}

}  // namespace

Tensor Tensor::Bytes(const Buffer& buffer) {
  // Cannot fail: no memory comes near the size at which a layout overflows.
  return {buffer, *TensorLayout::Make(Dtype::kU8, {static_cast<std::int64_t>(buffer.size())})};
}

absl::StatusOr<Tensor> Tensor::Slice(int axis, const SliceOptions& options) const {
  ASSIGN_OR_RETURN(axis, ResolveAxis(axis, layout.shape().size()));
  const std::int64_t step = options.step;
  if (step == 0) return Error(Reason::kInvalidArgument, "a slice's step cannot be zero");
  const std::int64_t extent = layout.shape()[axis];
  // Going down, -1 stands for the place before the first element.
  const std::int64_t lowest = step > 0 ? 0 : -1;
  const std::int64_t highest = lowest + extent;
  const auto bound = [&](std::optional<std::int64_t> index, std::int64_t missing) {
    return index ? std::clamp(*index < 0 ? *index + extent : *index, lowest, highest) : missing;
  };
  const std::int64_t start = bound(options.start, step > 0 ? lowest : highest);
  const std::int64_t stop = bound(options.stop, step > 0 ? highest : lowest);
  const bool empty = step > 0 ? stop <= start : stop >= start;

  Extents shape = layout.shape();
  Extents strides = layout.strides();
  shape[axis] = empty ? 0 : ((stop - start - (step > 0 ? 1 : -1)) / step) + 1;
  if (shape[axis] > 1) strides[axis] = StrideOf(layout, axis) * step;
  return ViewOf(*this, std::move(shape), std::move(strides),
                empty ? 0 : start * StrideOf(layout, axis));
}

absl::StatusOr<Tensor> Tensor::Select(int axis, std::int64_t index) const {
  ASSIGN_OR_RETURN(axis, ResolveAxis(axis, layout.shape().size()));
  const std::int64_t extent = layout.shape()[axis];
  if (index < -extent || index >= extent) {
    return Error(Reason::kOutOfRange, "index {} is outside axis {}, whose extent is {}", index,
                 axis, extent);
  }
  Extents shape = layout.shape();
  Extents strides = layout.strides();
  shape.erase(shape.begin() + axis);
  strides.erase(strides.begin() + axis);
  return ViewOf(*this, std::move(shape), std::move(strides),
                (index < 0 ? index + extent : index) * StrideOf(layout, axis));
}

absl::StatusOr<Tensor> Tensor::Permute(const std::vector<int>& axes) const {
  const std::size_t rank = layout.shape().size();
  Extents shape;
  Extents strides;
  std::vector<bool> named(rank);
  for (const int given : axes) {
    ASSIGN_OR_RETURN(const int axis, ResolveAxis(given, rank));
    named[axis] = true;
    shape.push_back(layout.shape()[axis]);
    strides.push_back(layout.strides()[axis]);
  }
  if (axes.size() != rank || std::count(named.begin(), named.end(), false) > 0) {
    return Error(Reason::kInvalidArgument, "expected each of {} axes once, found [{}]", rank,
                 Join(axes));
  }
  return ViewOf(*this, std::move(shape), std::move(strides), 0);
}

}  // namespace gpumemd
