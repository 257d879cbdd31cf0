// Making and passing on errors.

#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gpumemd/error.h"

namespace gpumemd {

// A status with `reason` and the status code that goes with it.
absl::Status MakeError(Reason reason, std::string_view message);

template <typename... Args>
absl::Status Error(Reason reason, fmt::format_string<Args...> format, Args&&... args) {
  return MakeError(reason, fmt::format(format, std::forward<Args>(args)...));
}

// A failed system call: "`what`: No such file or directory".
absl::Status SystemError(std::string_view what, int error_number = errno);

// `status` with "`context`: " before its message.
absl::Status Annotate(const absl::Status& status, std::string_view context);

std::string MessageOf(const absl::Status& status);

// The inverse of ReasonName.
Reason ParseReason(std::string_view name);

// Text from outside, fit for a message: quoted, without control characters, and cut if long.
std::string Quote(std::string_view text);

// Protobuf's strings must be UTF-8, and its own error for one that is not names no cause.
absl::Status ExpectUtf8(std::string_view what, std::string_view text);

inline absl::Status StatusOf(absl::Status status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

}  // namespace gpumemd

// Returns from the calling function if a Status or StatusOr is an error.
#define RETURN_IF_ERROR(...)                                                    \
  do {                                                                          \
    if (absl::Status failed = ::gpumemd::StatusOf(__VA_ARGS__); !failed.ok()) { \
      return failed;                                                            \
    }                                                                           \
  } while (false)

// Moves the value of a StatusOr into `target`, or returns its error from the calling function.
#define ASSIGN_OR_RETURN(target, ...) \
  GPUMEMD_ASSIGN_OR_RETURN(GPUMEMD_JOIN(result_, __COUNTER__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define GPUMEMD_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                        \
  if (!result.ok()) return result.status();           \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define GPUMEMD_JOIN(a, b) GPUMEMD_JOIN_EXPANDED(a, b)
#define GPUMEMD_JOIN_EXPANDED(a, b) a##b
