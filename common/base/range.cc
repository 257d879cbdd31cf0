#include "common/base/range.h"

#include "common/base/status.h"

namespace gpumemd {

StatusOr<Range> Range::Within(std::uint64_t capacity, std::uint64_t offset,
                              std::optional<std::uint64_t> size, std::string_view action) {
  if (offset <= capacity && size.value_or(0) <= capacity - offset) {
    return Range(offset, size.value_or(capacity - offset));
  }
  return Error(Reason::kOutOfRange, "{}{} at offset {} exceeds the buffer's {}", action,
               size ? Format(" of {} bytes", *size) : "", offset, capacity);
}

}  // namespace gpumemd
