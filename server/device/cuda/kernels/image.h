#pragma once

namespace gpumemd::kernels {

// The compiled kernels, as a fatbin. Null in a build without nvcc.
const void* Image();

}  // namespace gpumemd::kernels
