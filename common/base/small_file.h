#pragma once

#include <string>
#include <string_view>

#include "common/base/status.h"

namespace gpumemd {

// All of a file of credentials. `what` names it in errors.
StatusOr<std::string> ReadSmallFile(std::string_view what, const std::string& path);

// Without white space around it, and fit for a header. No error shows it.
StatusOr<std::string> CleanToken(std::string token, std::string_view what);
StatusOr<std::string> ReadToken(const std::string& path);

}  // namespace gpumemd
