// A shader sees only a window of a block: a part of one segment, no longer than the device's
// storage range. So a copy is cut into parts whose two ends each fit one.

#pragma once

#include <cstdint>

#include "server/device/strided_copy.h"

namespace gpumemd::server::vulkan {

// The bytes of a block from one end's lowest to its highest.
struct Span {
  // `stride` is Axis::to or Axis::from.
  static Span Of(BlockAddress origin, const Axes& axes, std::int64_t Axis::* stride);

  std::uint64_t begin;
  std::uint64_t end;
};

struct Windows {
  // The window with the most room after a byte. It begins at or before that byte.
  Span At(std::uint64_t offset) const;
  // Visits parts of the copy that fit, until one fails.
  absl::Status Cut(const StridedCopy& copy, StridedCopy::Visitor visit) const;
  // Refuses a copy that Cut would turn into very many parts, as happens when the source overlaps
  // itself intricately at the edge of a window. It is a dry run of Cut, so that such a copy is
  // refused before any of it is written, and without keeping a list of its parts.
  absl::Status ExpectFewParts(const StridedCopy& copy) const;

  // A window begins on a multiple of this, which divides the other two.
  std::uint64_t alignment;
  std::uint64_t max_bytes;
  std::uint64_t segment_bytes;
};

}  // namespace gpumemd::server::vulkan
