#pragma once

#include <cstdint>

#include "common/format/header.h"

namespace gpumemd::format {

enum class FileKind : std::uint8_t { kSafetensors, kGguf, kNpy, kShardIndex };

// Goes by the first bytes, as the files in a cache have no endings. The error for what people
// mistake for a checkpoint says what the file is.
StatusOr<FileKind> KindOf(const Source& source);

}  // namespace gpumemd::format
