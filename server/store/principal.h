#pragma once

#include <string>
#include <vector>

#include "gpumemd/info.h"

namespace gpumemd::server {

// Whom a call's credentials make the caller, and what they allow.
struct Principal {
  std::string tenant = "default";
  Role role = Role::kAdmin;
  bool may_map = true;
  std::vector<std::string> model_roots = {};
};

}  // namespace gpumemd::server
