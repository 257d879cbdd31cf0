#pragma once

#include <cstdint>
#include <string_view>

#include "common/format/header.h"

namespace gpumemd::format {

enum class FileKind : std::uint8_t { kSafetensors, kGguf, kNpy, kShardIndex };

// Ends each refusal of a pickle.
inline constexpr std::string_view kHowToConvert =
    "convert it to safetensors in Python, with its library's model.save_pretrained(FOLDER) or with "
    "huggingface_hub.save_torch_state_dict(torch.load(FILE, weights_only=True), FOLDER), after "
    "making that folder";

// Goes by the first bytes, as the files in a cache have no endings. The error for what people
// mistake for a checkpoint says what the file is.
StatusOr<FileKind> KindOf(const Source& source);

}  // namespace gpumemd::format
