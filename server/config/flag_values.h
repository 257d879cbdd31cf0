// Reading the values of the daemon's flags. An error says what was expected, but names no flag.

#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "gpumemd/info.h"

namespace gpumemd::server {

// A size of at least one block.
absl::StatusOr<std::uint64_t> ParseBlocks(const std::string& text);
// A whole number.
absl::StatusOr<std::chrono::seconds> ParseSeconds(const std::string& text);
// In seconds, with a fraction or without.
absl::StatusOr<std::chrono::milliseconds> ParseTimeout(const std::string& text);
// In octal.
absl::StatusOr<mode_t> ParseMode(const std::string& text);
// By name or number.
absl::StatusOr<gid_t> ParseGroup(const std::string& text);
absl::StatusOr<std::string> ParseTcpAddress(const std::string& text);
// An empty path, as from a variable that is not set, must not turn protection off.
absl::StatusOr<std::string> ParsePath(const std::string& text);
// Reads "NAME=N" into one of `limits`.
absl::Status SetLimit(const std::string& text, Limits& limits);

}  // namespace gpumemd::server
