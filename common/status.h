// The errors of common/base/status.h as Abseil's.

#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/base/status.h"
#include "gpumemd/error.h"

namespace gpumemd {

template <>
struct StatusConverter<absl::Status> {
  static absl::Status Convert(const Status& status);
};

template <typename T>
struct StatusConverter<absl::StatusOr<T>> {
  template <std::convertible_to<T> U>
  static absl::StatusOr<T> Convert(StatusOr<U>&& result) {
    if (!result.ok()) return result.status();
    return T(*std::move(result));
  }
};

// Converts Abseil's status to the core's, with its reason.
Status FromAbseil(const absl::Status& status);

std::string MessageOf(const absl::Status& status);
absl::Status Annotate(const absl::Status& status, std::string_view context);

}  // namespace gpumemd
