#include "gpumemd/typed_buffer.h"

#include "common/status.h"

namespace gpumemd::internal {

absl::StatusOr<std::uint64_t> BytesOf(std::uint64_t count, std::size_t width) {
  std::uint64_t bytes = 0;
  if (!__builtin_mul_overflow(count, width, &bytes)) return bytes;
  return Error(Reason::kOutOfRange, "{} elements of {} bytes overflow 64 bits", count, width);
}

absl::Status ExpectLength(std::string_view action, std::uint64_t expected, std::uint64_t found) {
  if (found == expected) return absl::OkStatus();
  return Error(Reason::kInvalidArgument, "{} of the whole buffer: expected {} elements, found {}",
               action, expected, found);
}

absl::Status ExpectWholeElements(std::uint64_t bytes, std::size_t width) {
  if (bytes % width == 0) return absl::OkStatus();
  return Error(Reason::kInvalidArgument,
               "a buffer of {} bytes does not hold a whole number of {}-byte elements", bytes,
               width);
}

}  // namespace gpumemd::internal
