#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/device/block.h"

namespace gpumemd::server {

// One loop of a copy, with its strides in bytes.
struct Axis {
  std::int64_t extent;
  std::int64_t to;
  std::int64_t from;
};

using Axes = absl::InlinedVector<Axis, 8>;

// A copy between two strided arrays, in its simplest form: the first axis is the run of bytes that
// are adjacent at both ends, the others follow by rising destination stride, and no two can be
// fused. The destination overlaps neither itself nor the source.
class StridedCopy {
 public:
  // Picks the axis along which to cut. Its extent must be more than 1.
  using AxisChooser = absl::FunctionRef<std::size_t(const Axes&)>;
  using Visitor = absl::FunctionRef<absl::Status(const StridedCopy&)>;

  // `axes` come in any order, with positive extents and any strides.
  StridedCopy(BlockAddress to, BlockAddress from, std::int64_t element_bytes, Axes axes);

  BlockAddress to() const { return to_; }
  BlockAddress from() const { return from_; }
  const Axes& axes() const { return axes_; }
  std::int64_t run_bytes() const { return axes_.front().extent; }
  std::int64_t bytes() const { return bytes_; }
  bool contiguous() const { return axes_.size() == 1; }
  // The widest word, of at most 16 bytes, that the offsets, strides and runs allow.
  int word_bytes() const;
  // The axes with the run counted in such words, and without any of extent 1.
  Axes WordAxes() const;

  // The part in which the index along one axis takes `count` values from `first`.
  StridedCopy Slice(std::size_t axis, std::int64_t first, std::int64_t count) const;

  // Cuts the copy into parts of at most `max_bytes`, and visits them until one fails. Cuts fall on
  // powers of two, and so keep what alignment there is.
  absl::Status Split(std::int64_t max_bytes, AxisChooser choose_axis, Visitor visit) const;

  // AxisChoosers that keep the runs of one end whole.
  static std::size_t OutermostInDestination(const Axes& axes) { return axes.size() - 1; }
  static std::size_t OutermostInSource(const Axes& axes);

 private:
  BlockAddress to_;
  BlockAddress from_;
  std::int64_t bytes_;
  Axes axes_;
};

}  // namespace gpumemd::server
