// What the parsers take and give.

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "common/base/layout.h"
#include "common/base/status.h"
#include "gpumemd/info.h"

namespace gpumemd::format {

// With these, what a hostile file can cost is bounded.
inline constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
inline constexpr std::size_t kMaxTensors = 1 << 20;
inline constexpr std::size_t kMaxMetadataEntries = 1 << 16;
inline constexpr std::size_t kMaxShards = 4096;
inline constexpr std::size_t kMaxSideFiles = 512;
inline constexpr std::uint64_t kMaxSideFileBytes = 256 << 20;

// The bytes of a file.
class Source {
 public:
  virtual ~Source() = default;

  virtual std::uint64_t size() const = 0;
  // The range lies within size().
  virtual StatusOr<std::string> Read(std::uint64_t offset, std::size_t size) const = 0;
};

struct StoredTensor {
  std::string name;
  StridedLayout layout;  // In the file. Its elements fill their range.
};

struct Header {
  // In the order of their bytes.
  std::vector<StoredTensor> tensors;
  Metadata metadata;
  // Where the tensors' bytes begin.
  std::uint64_t size_bytes = 0;
  // Above 1, the data is big-endian words of this size.
  std::size_t swap_bytes = 1;
};

}  // namespace gpumemd::format
