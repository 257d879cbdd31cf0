#pragma once

#include <string>
#include <vector>

#include "server/catalogue/declared_models.h"

namespace gpumemd::server {

// The [[model]] tables of a configuration file. An error starts with "PATH:LINE".
absl::StatusOr<std::vector<DeclaredModel>> ParseModels(const std::string& text,
                                                       const std::string& path,
                                                       const std::vector<std::string>& model_roots);

}  // namespace gpumemd::server
