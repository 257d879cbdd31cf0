// Making and applying patches on a CPU.

#pragma once

#include <optional>
#include <string>

#include "common/base/bytes.h"
#include "server/device/patch.h"

namespace gpumemd::patch {

// The two are of one size. Nothing if the patch would have more than `limit` bytes.
std::optional<std::string> Make(Bytes earlier, Bytes plain, std::size_t limit);

// Whether it is a patch for a chunk of `size` bytes, so that applying it stays inside both.
bool IsWellFormed(Bytes patch, std::size_t size);
void Apply(Bytes patch, MutableBytes plain);

}  // namespace gpumemd::patch
