// How devices are named.

#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/gpu_name.h"
#include "gpumemd/info.h"

namespace gpumemd {

// Comes before each GPU that DaemonInfo::backend_reason lists as left out.
inline constexpr std::string_view kLeftOutMarker = "; left out ";

// The index of the device that `name` means: an id, a UUID, a kind such as "cuda" for the first of
// that kind, or empty for the first of all.
absl::StatusOr<std::size_t> FindDevice(std::span<const DeviceInfo> devices, std::string_view name);

}  // namespace gpumemd
