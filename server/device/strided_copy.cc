#include "server/device/strided_copy.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "common/status.h"

namespace gpumemd::server {

StridedCopy::StridedCopy(std::byte* to, const std::byte* from, std::int64_t element_bytes,
                         Axes axes)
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

absl::Status StridedCopy::Split(std::int64_t max_bytes, Knife knife, Visitor visit) const {
  if (bytes_ <= max_bytes) return visit(*this);
  Axes axes = axes_;
  Axis& cut = axes[knife(axes)];
  const std::int64_t whole = cut.extent;
  const auto first = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(whole - 1));
  cut.extent = first;
  RETURN_IF_ERROR(StridedCopy(to_, from_, 1, axes).Split(max_bytes, knife, visit));
  cut.extent = whole - first;
  return StridedCopy(to_ + (first * cut.to), from_ + (first * cut.from), 1, axes)
      .Split(max_bytes, knife, visit);
}

std::size_t StridedCopy::OutermostInSource(const Axes& axes) {
  const auto distance = [](const Axis& axis) { return axis.extent > 1 ? std::abs(axis.from) : -1; };
  return std::ranges::max_element(axes, {}, distance) - axes.begin();
}

}  // namespace gpumemd::server
