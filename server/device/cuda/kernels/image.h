// The compiled kernels.

#pragma once

#include <cstdint>

namespace gpumemd::kernels {

// PTX that any supported driver compiles for such a GPU. Null in a build without nvcc.
const char* Ptx(std::uint32_t compute_capability_major);

// Machine code, which saves the driver that work. Null unless the build names architectures.
const void* Fatbin();

}  // namespace gpumemd::kernels
