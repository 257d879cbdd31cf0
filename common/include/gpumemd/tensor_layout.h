#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gpumemd/strided_layout.h"

namespace gpumemd {

// How a tensor's elements lie in a buffer. Its base class has the accessors.
class TensorLayout : public StridedLayout {
 public:
  // Strides count elements and may be zero or negative; none means row-major. `offset_bytes` is
  // where the element with all indices zero lies. A dtype narrower than a byte must be row-major
  // and fill whole bytes. Fails with Reason::kInvalidArgument, or with kOutOfRange if an element
  // would lie before the buffer or its offset would overflow.
  static absl::StatusOr<TensorLayout> Make(Dtype dtype, std::vector<std::int64_t> shape,
                                           std::vector<std::int64_t> strides = {},
                                           std::uint64_t offset_bytes = 0);

  explicit TensorLayout(StridedLayout layout) : StridedLayout(std::move(layout)) {}
};

}  // namespace gpumemd
