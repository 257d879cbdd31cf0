#pragma once

#include <cstdint>
#include <functional>
#include <stop_token>

#include "common/chunk.h"
#include "gpumemd/buffer.h"

namespace gpumemd::internal {

// The bytes for a whole buffer, produced as they are sent so that they are never all in memory.
struct Source {
  // Called from several threads at once, with offsets that are multiples of 256.
  std::function<absl::Status(std::uint64_t offset, MutableBytes out)> read;
  Progress progress;
  std::stop_token stop;
};

}  // namespace gpumemd::internal
