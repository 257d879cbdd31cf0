// How devices are named, and what the daemon and its clients both say about them.

#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "gpumemd/info.h"

namespace gpumemd {

// Comes before each GPU that DaemonInfo::backend_reason lists as left out.
inline constexpr std::string_view kLeftOutMarker = "; left out ";

inline constexpr std::string_view kExclusiveModeRemedy =
    "run `nvidia-smi --compute-mode=DEFAULT` as root, or share the GPU through MPS";

// Whether `name` is `uuid`, in either case and with or without its prefix. "GPU-" and "MIG-" are
// alike: nvidia-smi gives a MIG instance the second, and programs that ask CUDA give it the first.
bool SameUuid(std::string_view name, std::string_view uuid);

// With "GPU-" for "MIG-", as ExportedBlock has it: clients may compare that with CUDA's UUID.
std::string WithGpuPrefix(std::string uuid);

// The index of the device that `name` means: an id, a UUID, "cuda" or "cpu" for the first of that
// kind, or empty for the first of all.
absl::StatusOr<std::size_t> FindDevice(std::span<const DeviceInfo> devices, std::string_view name);

}  // namespace gpumemd
