#pragma once

#include "common/format/file_tree.h"

namespace gpumemd::format {

// The file to load for a model's folder, or for a model in a Hugging Face cache. Never guesses
// between several.
StatusOr<Entry> FindCheckpointIn(const Entry& folder);

}  // namespace gpumemd::format
