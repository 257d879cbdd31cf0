#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "gpumemd/info.h"

namespace gpumemd {

// The index of the device that `name` means: an id, a UUID, "cuda" or "cpu" for the first of that
// kind, or empty for the first of all.
absl::StatusOr<std::size_t> FindDevice(std::span<const DeviceInfo> devices, std::string_view name);

}  // namespace gpumemd
