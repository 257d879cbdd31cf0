// Making and passing on errors.
//
// Status and StatusOr work like Abseil's, which client/core and all that it links must do without.
// Other code uses Abseil's, to which these convert by themselves: see common/status.h.

#pragma once

#include <cerrno>
#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/base/strings.h"
#include "gpumemd/reason.h"

namespace gpumemd {

// A specialization's `Convert` makes a `To` of a Status or a StatusOr.
template <typename To>
struct StatusConverter;

template <typename To, typename From>
concept ConvertsStatus = requires(From from) { StatusConverter<To>::Convert(std::move(from)); };

// NOLINTBEGIN(google-explicit-constructor): they convert as Abseil's do.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(Reason reason, std::string message) : reason_(reason), message_(std::move(message)) {}

  bool ok() const { return !reason_; }
  Reason reason() const { return reason_.value_or(Reason::kUnknown); }
  const std::string& message() const { return message_; }

  // Keeps the first error.
  void Update(const Status& other) {
    if (ok()) *this = other;
  }
  void IgnoreError() const {}

  template <ConvertsStatus<Status> To>
  operator To() const {
    return StatusConverter<To>::Convert(*this);
  }

 private:
  std::optional<Reason> reason_;
  std::string message_;
};

template <typename T>
class [[nodiscard]] StatusOr {
 public:
  StatusOr(Status error) : status_(std::move(error)) {}
  template <std::convertible_to<T> U = T>
    requires(!std::same_as<std::remove_cvref_t<U>, StatusOr>)
  StatusOr(U&& value) : value_(std::in_place, std::forward<U>(value)) {}

  bool ok() const { return value_.has_value(); }
  const Status& status() const { return status_; }

  T& operator*() & { return *value_; }
  const T& operator*() const& { return *value_; }
  T&& operator*() && { return *std::move(value_); }
  T* operator->() { return &*value_; }
  const T* operator->() const { return &*value_; }
  // These throw if there is none.
  T value() const& { return value_.value(); }
  T value() && { return std::move(value_).value(); }
  T value_or(T otherwise) const { return value_.value_or(std::move(otherwise)); }

  template <ConvertsStatus<StatusOr> To>
  operator To() && {
    return StatusConverter<To>::Convert(std::move(*this));
  }

 private:
  Status status_;
  std::optional<T> value_;
};
// NOLINTEND(google-explicit-constructor)

inline Status OkStatus() { return {}; }

inline Status MakeError(Reason reason, std::string_view message) {
  return {reason, std::string(message)};
}

template <typename... Args>
Status Error(Reason reason, FormatString<std::type_identity_t<Args>...> format,
             const Args&... args) {
  return {reason, Format<Args...>(format, args...)};
}

// A failed system call: "`what`: No such file or directory".
Status SystemError(std::string_view what, int error_number = errno);

// `status` with "`context`: " before its message.
Status Annotate(const Status& status, std::string_view context);

inline Reason ReasonOf(const Status& status) { return status.reason(); }
inline std::string MessageOf(const Status& status) { return status.message(); }

// The inverse of ReasonName.
Reason ParseReason(std::string_view name);
// The gRPC status code that goes with a reason.
int StatusCodeOf(Reason reason);

// Protobuf's strings must be UTF-8, and its own error for one that is not names no cause.
Status ExpectUtf8(std::string_view what, std::string_view text);

// Takes a Status or a StatusOr, of either kind.
template <typename Result>
auto StatusOf(const Result& result) {
  if constexpr (requires { result.status(); }) {
    return result.status();
  } else {
    return result;
  }
}

}  // namespace gpumemd

// Returns from the calling function if a Status or StatusOr is an error.
#define RETURN_IF_ERROR(...)                                            \
  do {                                                                  \
    if (auto failed = ::gpumemd::StatusOf(__VA_ARGS__); !failed.ok()) { \
      return failed;                                                    \
    }                                                                   \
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
