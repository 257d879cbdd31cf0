#pragma once

#include <cstddef>

#include "common/status.h"

namespace gpumemd::internal {

// Counts a negative axis from the end.
inline absl::StatusOr<int> ResolveAxis(int axis, std::size_t rank) {
  const int count = static_cast<int>(rank);
  if (axis >= -count && axis < count) return axis < 0 ? axis + count : axis;
  return Error(Reason::kInvalidArgument, "a tensor of rank {} has no axis {}", rank, axis);
}

}  // namespace gpumemd::internal
