#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"

namespace gpumemd::cli {

enum ExitStatus : std::uint8_t {
  kSuccess = 0,
  kFailure = 1,
  kUsage = 2,
  kNoDaemon = 3,
  kNotFound = 4,
  kNoMemory = 5,
  kConflict = 6,
  kDenied = 7,
  kNotInTime = 8,
};

// A status, a tab and its meaning on each line.
inline constexpr const char* kExitHelp =
    "0\tSuccess\n"
    "1\tAny other failure\n"
    "2\tBad usage\n"
    "3\tThe daemon is unreachable or unhealthy\n"
    "4\tNo such bundle, device or file to load\n"
    "5\tOut of memory\n"
    "6\tNot the expected version, or the bundle is in use\n"
    "7\tThe credentials are refused, or do not allow it\n"
    "8\twait ran out of time";

// Prints the error, if it is one, on standard error.
ExitStatus Report(const absl::Status& status, std::string_view command, bool json);

}  // namespace gpumemd::cli
