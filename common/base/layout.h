#pragma once

#include <cstdint>
#include <vector>

#include "common/base/status.h"
#include "gpumemd/strided_layout.h"

namespace gpumemd {

struct internal::LayoutBuilder {
  // As TensorLayout::Make.
  static StatusOr<StridedLayout> Make(Dtype dtype, std::vector<std::int64_t> shape,
                                      std::vector<std::int64_t> strides = {},
                                      std::uint64_t offset_bytes = 0);
};

using internal::LayoutBuilder;

}  // namespace gpumemd
