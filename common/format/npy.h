// NumPy's .npy format, versions 1 to 3: a Python dict that describes one array, and its bytes.

#pragma once

#include <string>
#include <string_view>

#include "common/format/header.h"

namespace gpumemd::format {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Gives one tensor, named "data". Also checks that it fills the rest of the file exactly.
StatusOr<Header> ReadNpyHeader(const Source& source);

// The start of a file, which the elements are to follow, packed and row-major. The strides and the
// offset are not used.
StatusOr<std::string> MakeNpyHeader(const StridedLayout& layout);

}  // namespace gpumemd::format
