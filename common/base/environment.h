#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

namespace gpumemd {

// The first that is not empty of `value`, the environment's `variable`, and `otherwise`.
inline std::string OrEnvironment(std::string_view value, const char* variable,
                                 std::string_view otherwise = {}) {
  if (!value.empty()) return std::string(value);
  const char* found = std::getenv(variable);
  return std::string(found != nullptr && *found != '\0' ? found : otherwise);
}

}  // namespace gpumemd
