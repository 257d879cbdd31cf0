#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "common/format/file.h"

namespace gpumemd::format {

// Ranges of files, laid end to end at 256-byte alignment and read as one.
class Image {
 public:
  static constexpr std::uint64_t kAlignment = 256;

  // Returns where the range lies in the image. `swap_bytes` is as in Header. `file` must outlive
  // this object.
  std::uint64_t Append(const File& file, std::uint64_t file_offset, std::uint64_t size,
                       std::size_t swap_bytes);

  std::uint64_t size() const { return size_; }

  // Thread-safe. Ranges that are neighbours in a file take one system call, a thousand at a time.
  Status Read(std::uint64_t offset, std::span<std::byte> out) const;

 private:
  struct Run {
    const File* file;
    std::uint64_t file_offset;
    std::uint64_t begin;
    std::uint64_t end;
    std::size_t swap_bytes;
  };

  std::vector<Run> runs_;  // In order; none is empty.
  std::uint64_t size_ = 0;
};

}  // namespace gpumemd::format
