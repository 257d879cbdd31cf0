#include "server/device/strided_copy.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "common/status.h"

namespace gpumemd::server {

StridedCopy::StridedCopy(BlockAddress to, BlockAddress from, std::int64_t element_bytes, Axes axes)
    : to_(to), from_(from), bytes_(element_bytes), axes_{{element_bytes, 1, 1}} {
  for (Axis& axis : axes) {
    bytes_ *= axis.extent;
    if (axis.to >= 0) continue;
    to_ += (axis.extent - 1) * axis.to;
    from_ += (axis.extent - 1) * axis.from;
    axis = {axis.extent, -axis.to, -axis.from};
  }
  std::ranges::sort(axes, {}, &Axis::to);
  for (const Axis& axis : axes) {
    Axis& inner = axes_.back();
    if (axis.to == inner.extent * inner.to && axis.from == inner.extent * inner.from) {
      inner.extent *= axis.extent;
    } else if (axis.extent > 1) {
      axes_.push_back(axis);
    }
  }
}

int StridedCopy::word_bytes() const {
  std::uint64_t bits = 16 | run_bytes() | to_.offset | from_.offset;
  for (std::size_t i = 1; i < axes_.size(); ++i) bits |= axes_[i].to | axes_[i].from;
  return 1 << std::countr_zero(bits);
}

Axes StridedCopy::WordAxes() const {
  const int word = word_bytes();
  Axes axes = axes_;
  axes.front() = {run_bytes() / word, word, word};
  if (axes.front().extent == 1) axes.erase(axes.begin());
  return axes;
}

StridedCopy StridedCopy::Slice(std::size_t axis, std::int64_t first, std::int64_t count) const {
  Axes axes = axes_;
  axes[axis].extent = count;
  return {to_ + (first * axes_[axis].to), from_ + (first * axes_[axis].from), 1, std::move(axes)};
}

absl::Status StridedCopy::Split(std::int64_t max_bytes, AxisChooser choose_axis,
                                Visitor visit) const {
  if (bytes_ <= max_bytes) return visit(*this);
  const std::size_t axis = choose_axis(axes_);
  const std::int64_t whole = axes_[axis].extent;
  const auto first = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(whole - 1));
  RETURN_IF_ERROR(Slice(axis, 0, first).Split(max_bytes, choose_axis, visit));
  return Slice(axis, first, whole - first).Split(max_bytes, choose_axis, visit);
}

std::size_t StridedCopy::OutermostInSource(const Axes& axes) {
  const auto distance = [](const Axis& axis) { return axis.extent > 1 ? std::abs(axis.from) : -1; };
  return std::ranges::max_element(axes, {}, distance) - axes.begin();
}

}  // namespace gpumemd::server
