// The choice of a kernel and its arguments.

#pragma once

#include <variant>

#include "server/device/cuda/kernels/arguments.h"
#include "server/device/strided_copy.h"

namespace gpumemd::kernels {

struct Launch {
  int word_bytes;
  // Of kThreads threads each.
  std::uint32_t blocks;
  std::uint32_t shared_bytes;
  std::variant<DirectArguments, TiledArguments> arguments;
};

// The device pointers of a copy's two ends.
struct Pointers {
  std::uint64_t to;
  std::uint64_t from;
};

// `copy` has at most kMaxWords words.
Launch ChooseLaunch(const server::StridedCopy& copy, Pointers pointers);

}  // namespace gpumemd::kernels
