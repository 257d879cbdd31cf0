#pragma once

#include <optional>
#include <string_view>

#include "server/operations/residency.h"

namespace gpumemd::server {

// The core of the Move RPC. After a failure the bundle is where it was, or has been woken.
absl::StatusOr<BundleInfo> Move(Caller& caller, const WakeParams& params, std::string_view device,
                                std::optional<std::uint64_t> expected_version);

}  // namespace gpumemd::server
