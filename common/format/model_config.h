// What a model's JSON files say about where its weights are.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/format/header.h"

namespace gpumemd::format {

struct ModelConfig {
  // Whether it has the key by which each library knows the model's class.
  bool for_transformers = false;
  bool for_diffusers = false;
  // The file that transformers takes in place of its usual ones. Not yet checked.
  std::optional<std::string> transformers_weights;
};

StatusOr<ModelConfig> ReadModelConfig(const Source& source);

// The components that a diffusers pipeline's model_index.json lists, and does not leave null.
StatusOr<std::vector<std::string>> ReadPipelineComponents(const Source& source);

// The subfolders in the modules.json of sentence-transformers.
StatusOr<std::vector<std::string>> ReadModulePaths(const Source& source);

}  // namespace gpumemd::format
