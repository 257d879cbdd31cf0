#pragma once

#include <cstddef>

namespace gpumemd::core {

// Like memcpy, but with non-temporal stores. They bypass the CPU's caches, which saves reading each
// line before it is overwritten.
void StreamingCopy(std::byte* to, const std::byte* from, std::size_t size);

}  // namespace gpumemd::core
