// The safetensors format: a 64-bit length, that much JSON, and the tensors' bytes.

#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/format/header.h"

namespace gpumemd::format {

inline constexpr std::string_view kSafetensorsEnding = ".safetensors";

// Also checks that the tensors fill the rest of the file exactly.
StatusOr<Header> ReadSafetensorsHeader(const Source& source);

// The start of a file, which the tensors' elements are to follow in this order, packed and
// row-major. Strides and offsets are not used. With the widest dtypes first, all are aligned.
StatusOr<std::string> MakeSafetensorsHeader(std::span<const StoredTensor> tensors,
                                            const Metadata& metadata);

}  // namespace gpumemd::format
