#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gpumemd::internal {

// All of a file of credentials. `what` names it in errors.
absl::StatusOr<std::string> ReadSmallFile(std::string_view what, const std::string& path);

}  // namespace gpumemd::internal
