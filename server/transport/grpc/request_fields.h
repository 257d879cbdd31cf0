// Fields that several requests have.

#pragma once

#include <algorithm>
#include <optional>

#include "server/dispatch/call.h"
#include "server/operations/residency.h"

namespace gpumemd::server {

std::optional<std::uint64_t> ExpectedVersion(const auto& request) {
  if (!request.has_expected_version()) return std::nullopt;
  return request.expected_version();
}

// The deadline of a long poll.
BundleTable::Deadline DeadlineOf(const auto& request) {
  constexpr std::uint64_t kLongestMs = 60'000;
  const std::chrono::milliseconds wait(std::min<std::uint64_t>(request.wait_ms(), kLongestMs));
  return std::chrono::steady_clock::now() + wait;
}

WakeParams WakeParamsOf(const Call& call, const auto& request) {
  return {request.name(), call.authenticated().principal.model_roots};
}

}  // namespace gpumemd::server
