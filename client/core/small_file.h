#pragma once

#include <string>
#include <string_view>

#include "common/base/status.h"

namespace gpumemd::core {

// All of a file of credentials. `what` names it in errors.
StatusOr<std::string> ReadSmallFile(std::string_view what, const std::string& path);

}  // namespace gpumemd::core
