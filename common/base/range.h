#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "common/base/status.h"

namespace gpumemd {

// The bytes from `begin` up to `end`.
struct ByteRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

// A run of bytes that is known to lie inside its buffer.
class Range {
 public:
  // `size` bytes at `offset`, or all from there on, in a buffer of `capacity` bytes. `action`
  // starts the error message: "upload of 4096 bytes at offset 1024 exceeds the buffer's 2048".
  static StatusOr<Range> Within(std::uint64_t capacity, std::uint64_t offset,
                                std::optional<std::uint64_t> size, std::string_view action);

  std::uint64_t offset() const { return offset_; }
  std::uint64_t size() const { return size_; }

 private:
  Range(std::uint64_t offset, std::uint64_t size) : offset_(offset), size_(size) {}

  std::uint64_t offset_;
  std::uint64_t size_;
};

}  // namespace gpumemd
