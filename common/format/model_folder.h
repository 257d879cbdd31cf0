// What a model's folder holds: weights, perhaps for several components, and the files beside them.

#pragma once

#include <string>
#include <vector>

#include "common/format/file_tree.h"

namespace gpumemd::format {

// A file, and its path in the model's folder.
struct FolderFile {
  std::string path;
  Entry entry;
};

struct Component {
  // Its subfolder with a slash, or nothing for the folder itself. Begins its tensors' names.
  std::string prefix;
  FolderFile weights;  // A file, or an index of shards.
  // config.json names that file, and so no other will do.
  bool named_by_config = false;
};

// The weights of a diffusers pipeline, of a sentence-transformers model, or of the one model in any
// other folder. Never guesses between several.
StatusOr<std::vector<Component>> FindComponents(const Entry& folder);

// The configuration, tokenizer and code of the model in `folder`; none if it is no library's.
StatusOr<std::vector<FolderFile>> FindSideFiles(const Entry& folder);

}  // namespace gpumemd::format
