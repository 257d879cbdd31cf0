#pragma once

#include "common/base/bytes.h"

namespace gpumemd::server {

// XXH3, of 64 bits.
std::uint64_t Checksum(Bytes bytes);

}  // namespace gpumemd::server
