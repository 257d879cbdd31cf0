// GGUF, versions 2 and 3: typed metadata, a table of tensors, and their aligned bytes.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/header.h"

namespace gpumemd::format {

inline constexpr std::string_view kGgufMagic = "GGUF";
inline constexpr std::string_view kGgufEnding = ".gguf";

// Reads only the header, which is all that `source` need have. Shapes are row-major, and so the
// reverse of the file's. A quantized tensor is U8, its last extent counts bytes, and the metadata
// "gguf.type.NAME" names its blocks. The file's own scalars and short strings are there as text.
StatusOr<Header> ReadGgufHeader(const Source& source);

// What each tensor's bytes are padded to.
std::uint64_t GgufAlignment(const Header& header);

// The names of all files of the model that the file `name` belongs to, in order.
StatusOr<std::vector<std::string>> GgufSplitNames(std::string_view name, const Header& header);

// Fails unless this is the header of split `index`, from zero, of a model with so many splits and
// tensors.
Status ExpectGgufSplit(const Header& header, std::uint64_t index, std::uint64_t splits,
                       std::uint64_t tensors);

}  // namespace gpumemd::format
