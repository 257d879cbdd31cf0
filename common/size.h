// Sizes in bytes, as people type and read them.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"

namespace gpumemd {

// Reads "4096", "512MiB", "2G" or "1.5 gb", in any case. KB, MB, GB and TB are powers of 1000;
// K, Ki and KiB and their like are powers of 1024.
absl::StatusOr<std::uint64_t> ParseSize(std::string_view text);

// "512 B", "1.50 GiB".
std::string FormatSize(std::uint64_t bytes);

}  // namespace gpumemd
