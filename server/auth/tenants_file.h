#pragma once

#include <map>
#include <string>

#include "server/auth/tenants.h"
#include "server/engine/engine.h"

namespace gpumemd::server {

struct TenantsFile {
  Tenants tenants;
  std::map<std::string, Quota> quotas;
};

// docs/security.md gives the format. An error says where the mistake is, and never repeats what
// stands in place of a token. A tenant that names no model roots or peer token gets those of
// `defaults`.
absl::StatusOr<TenantsFile> ParseTenantsFile(const std::string& text, Principal defaults);

}  // namespace gpumemd::server
