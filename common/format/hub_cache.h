// The layout of a Hugging Face cache: models--ORG--NAME/{refs,snapshots,blobs}.

#pragma once

#include <string_view>

#include "common/format/file_tree.h"

namespace gpumemd::format {

// What `path` names in `tree`: a file or folder, or else the snapshot of ORG/NAME[@REVISION] in one
// of its caches. For a model's folder in a cache, it is the snapshot of main.
StatusOr<Entry> FindModel(const FileTree& tree, std::string_view path);

}  // namespace gpumemd::format
