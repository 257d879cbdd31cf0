#pragma once

#include "server/device/cuda/kernels/launch.h"

namespace gpumemd::kernels {

// Chooses the shape of the tiles and their layout in shared memory. `axes` are a copy's WordAxes.
Launch TiledLaunch(Pointers pointers, int word_bytes, const server::Axes& axes);

}  // namespace gpumemd::kernels
