#include "gpumemd/tensor_layout.h"

#include "common/base/layout.h"
#include "common/status.h"

namespace gpumemd {

absl::StatusOr<TensorLayout> TensorLayout::Make(Dtype dtype, std::vector<std::int64_t> shape,
                                                std::vector<std::int64_t> strides,
                                                std::uint64_t offset_bytes) {
  ASSIGN_OR_RETURN(StridedLayout layout,
                   LayoutBuilder::Make(dtype, std::move(shape), std::move(strides), offset_bytes));
  return TensorLayout(std::move(layout));
}

}  // namespace gpumemd
