#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gpumemd {

std::vector<std::string> KeysOf(const auto& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

// The one of `known` that `name` is likely a misspelling of, or nothing.
std::string LikelyMeant(std::string_view name, std::span<const std::string> known);

// `unknown key "rol"; did you mean "role"?`
std::string UnknownKey(std::string_view key, std::span<const std::string> known);

}  // namespace gpumemd
