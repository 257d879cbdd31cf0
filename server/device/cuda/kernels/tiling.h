#pragma once

#include "server/device/cuda/kernels/launch.h"

namespace gpumemd::kernels {

// Chooses the shape of the tiles and their layout in shared memory. `axes` are those of `copy`,
// counted in words and without any of extent 1.
Launch TiledLaunch(const server::StridedCopy& copy, int word_bytes, const server::Axes& axes);

}  // namespace gpumemd::kernels
