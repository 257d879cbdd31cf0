// What a model's config.json says about which files hold its weights.

#pragma once

#include <optional>
#include <string>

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

}  // namespace gpumemd::format
