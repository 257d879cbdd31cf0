// How GPUs are named, and what the daemon and its clients both say about them.

#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace gpumemd {

inline constexpr std::string_view kExclusiveModeRemedy =
    "run `nvidia-smi --compute-mode=DEFAULT` as root, or share the GPU through MPS";

// The usual form of 36 characters, without a prefix.
std::string FormatUuid(std::span<const std::byte, 16> bytes);

// Whether `name` is `uuid`, in either case and with or without its prefix. "GPU-" and "MIG-" are
// alike: nvidia-smi gives a MIG instance the second, and programs that ask CUDA give it the first.
bool SameUuid(std::string_view name, std::string_view uuid);

// With "GPU-" for "MIG-", as ExportedBlock has it: clients may compare that with CUDA's UUID.
std::string WithGpuPrefix(std::string uuid);

}  // namespace gpumemd
