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

// The widest word that the addresses, strides and runs of `copy` allow.
int WordBytes(const server::StridedCopy& copy);

// `copy` has at most kMaxWords words.
Launch ChooseLaunch(const server::StridedCopy& copy);

}  // namespace gpumemd::kernels
