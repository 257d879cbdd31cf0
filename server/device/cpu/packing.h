// Packing on a CPU. A chunk is at most kChunkBytes, and no codec here is kRaw. All addresses are
// multiples of 4.

#pragma once

#include "common/base/bytes.h"
#include "server/device/packing.h"

namespace gpumemd::packing {

// The size that `plain` has when it is packed, which may be more than its own.
std::uint32_t Measure(Codec codec, Bytes plain);

// Returns that size. Unless it is more than `packed` has, writes the packed chunk there.
std::uint32_t Pack(Codec codec, Bytes plain, MutableBytes packed);

// Returns false if `packed` is malformed. It never reads or writes outside the two.
bool Unpack(Codec codec, Bytes packed, MutableBytes plain);

}  // namespace gpumemd::packing
