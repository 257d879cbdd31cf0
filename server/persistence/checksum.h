#pragma once

#include <array>

#include "common/base/bytes.h"

namespace gpumemd::server {

// XXH3, of 64 bits.
std::uint64_t Checksum(Bytes bytes);
// XXH3, of 128 bits: the low half, and the high one.
std::array<std::uint64_t, 2> WideChecksum(Bytes bytes);
// XXH64, which is simple enough for a kernel to have too.
std::uint64_t LeafChecksum(Bytes bytes);

}  // namespace gpumemd::server
