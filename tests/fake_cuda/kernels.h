// Runs the daemon's own kernel code on the host, one thread after another, with every access
// checked.

#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace fake_cuda {

struct Grid {
  int device;
  std::uint32_t blocks;
  std::uint32_t threads;
  std::uint32_t shared_bytes;
};

bool HasKernel(const std::string& name);

// The work of one launch, with a copy of its arguments.
std::function<void()> BindKernel(const std::string& name, Grid grid, const void* arguments);

}  // namespace fake_cuda
