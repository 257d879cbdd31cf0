// The daemon's log, on standard error. Never give it a token or a handle, and Quote what clients
// have named.

#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string_view>
#include <utility>

namespace gpumemd::server {

enum class Level : std::uint8_t { kInfo, kWarning, kError };

void WriteLog(Level level, std::string_view message);

template <typename... Args>
void Log(Level level, fmt::format_string<Args...> format, Args&&... args) {
  WriteLog(level, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace gpumemd::server
