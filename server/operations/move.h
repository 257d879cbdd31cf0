#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "server/engine/caller.h"

namespace gpumemd::server {

// The core of the Move RPC. After a failure the bundle is where it was.
absl::StatusOr<BundleInfo> Move(Caller& caller, const std::string& name, std::string_view device,
                                std::optional<std::uint64_t> expected_version);

}  // namespace gpumemd::server
