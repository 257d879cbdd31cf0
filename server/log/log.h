// The daemon's log, on standard error. Never give it a token or a handle, and Quote what clients
// have named.

#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string_view>
#include <utility>

namespace gpumemd::server {

enum class Level : std::uint8_t { kDebug, kInfo, kWarning, kError };

struct LogOptions {
  // The least that is written.
  Level level = Level::kInfo;
  bool json = false;
};

// Must come before any thread starts.
void ConfigureLog(const LogOptions& options);

// Writes one line, whatever bytes `message` holds.
void WriteLog(Level level, std::string_view message);

template <typename... Args>
void Log(Level level, fmt::format_string<Args...> format, Args&&... args) {
  WriteLog(level, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace gpumemd::server
