#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gpumemd/info.h"

namespace gpumemd::server {

// Whom a call's credentials make the caller, and what they allow.
struct Principal {
  // The tenant whose usage and leases it sees; none stands for all.
  std::optional<std::string> VisibleTenant() const {
    return role == Role::kAdmin ? std::nullopt : std::optional(tenant);
  }

  std::string tenant = "default";
  Role role = Role::kAdmin;
  bool may_map = true;
  std::vector<std::string> model_roots = {};
  // What the daemon proves itself with to others, for this tenant.
  std::string peer_token_file = {};
};

}  // namespace gpumemd::server
