#pragma once

#include <string>
#include <string_view>

#include "common/base/status.h"

namespace gpumemd {

// Reads a whole file of up to 4 MiB, such as a certificate. `what` names it in errors.
StatusOr<std::string> ReadSmallFile(std::string_view what, const std::string& path);

// Trims a bearer token, and checks that it can be sent in a header. No error shows the token.
StatusOr<std::string> CleanToken(std::string token, std::string_view what);
// Reads a bearer token from a file, and cleans it as CleanToken does.
StatusOr<std::string> ReadToken(const std::string& path);

}  // namespace gpumemd
