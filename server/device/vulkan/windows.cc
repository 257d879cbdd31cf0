#include "server/device/vulkan/windows.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>

#include "common/status.h"

namespace gpumemd::server::vulkan {
namespace {

// Cuts off `count` indices along an axis: its first ones, or its last.
struct AxisCut {
  std::size_t axis;
  std::int64_t count;
  bool from_last;
};

// Cuts off as much of the end's lowest part as fits its window. Nothing if all of it fits.
std::optional<AxisCut> ForWindow(const Windows& windows, BlockAddress origin, const Axes& axes,
                                 std::int64_t Axis::* stride) {
  const Span span = Span::Of(origin, axes, stride);
  const auto excess = static_cast<std::int64_t>(span.end - windows.At(span.begin).end);
  if (excess <= 0) return std::nullopt;
  const auto reach = [stride](const Axis& axis) {
    return (axis.extent - 1) * std::abs(axis.*stride);
  };
  const auto* widest = std::ranges::max_element(axes, {}, reach);
  const std::int64_t step = std::abs(widest->*stride);
  std::int64_t count = widest->extent - ((excess + step - 1) / step);
  if (count <= 0) {
    // Not even one row fits. If rows interleave, many do not, and are best cut along another axis.
    const bool interleaved = std::cmp_greater(span.end - span.begin - reach(*widest), step);
    count = interleaved ? widest->extent / 2 : 1;
  }
  return AxisCut{static_cast<std::size_t>(widest - axes.begin()), count, widest->*stride < 0};
}

}  // namespace

Span Span::Of(BlockAddress origin, const Axes& axes, std::int64_t Axis::* stride) {
  Span span{origin.offset, origin.offset + 1};
  for (const Axis& axis : axes) {
    (axis.*stride < 0 ? span.begin : span.end) += (axis.extent - 1) * axis.*stride;
  }
  return span;
}

Span Windows::At(std::uint64_t offset) const {
  const std::uint64_t begin = offset / alignment * alignment;
  return {begin, std::min(begin + max_bytes, ((offset / segment_bytes) + 1) * segment_bytes)};
}

absl::Status Windows::Cut(const StridedCopy& copy, StridedCopy::Visitor visit) const {
  for (StridedCopy rest = copy;;) {
    std::optional<AxisCut> cut = ForWindow(*this, rest.to(), rest.axes(), &Axis::to);
    if (!cut) cut = ForWindow(*this, rest.from(), rest.axes(), &Axis::from);
    if (!cut) return visit(rest);
    const auto [axis, count, from_last] = *cut;
    const std::int64_t others = rest.axes()[axis].extent - count;
    RETURN_IF_ERROR(Cut(rest.Slice(axis, from_last ? others : 0, count), visit));
    rest = rest.Slice(axis, from_last ? 0 : count, others);
  }
}

absl::Status Windows::ExpectFewParts(const StridedCopy& copy) const {
  static constexpr int kMostParts = 1 << 17;
  int parts = 0;
  return Cut(copy, [&parts](const StridedCopy&) -> absl::Status {
    if (++parts <= kMostParts) return absl::OkStatus();
    return Error(Reason::kUnsupported,
                 "a Vulkan device would need over {} steps for this copy, as its modes interleave "
                 "across the driver's allocations or storage ranges; copy it in parts",
                 kMostParts);
  });
}

}  // namespace gpumemd::server::vulkan
