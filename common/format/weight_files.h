// Which of a folder's files hold its model, judged by their names. Lists of names are sorted.

#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/format/model_config.h"

namespace gpumemd::format {

using FileNames = std::vector<std::string>;

// The file that transformers, diffusers or PEFT takes by default, or where none of them finds one,
// the only checkpoint. Fails if they disagree or take a pickle.
StatusOr<std::string> ChooseWeights(const FileNames& names, const ModelConfig& config);

// Whether any of the files holds tensors, in a format that loads or in a pickle.
bool HasWeights(const FileNames& names);

// Whether a config.json has more than one safetensors checkpoint to choose from.
bool HasSeveralCheckpoints(const FileNames& names);

// Where a library would look for the tensors of the file or index at `path` if they were in one
// file.
std::string UnshardedName(const std::string& path);

// The first few, for a message.
std::string QuoteNames(const FileNames& names);

}  // namespace gpumemd::format
