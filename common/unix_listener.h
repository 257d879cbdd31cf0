// Listening on a Unix socket, so that a restart needs no clean-up and a second server is refused.

#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/unique_fd.h"

namespace gpumemd {

// Makes the socket's folder, and locks `path`.lock for as long as the result lives. `server` names
// who else could hold it.
absl::StatusOr<UniqueFd> LockSocketPath(const std::string& path, std::string_view server);

// Non-blocking. Replaces a stale socket, and nothing else. Without a `group`, it has the one that
// any new file in its folder gets.
absl::StatusOr<UniqueFd> ListenUnix(const std::string& path, int type, mode_t mode,
                                    std::optional<gid_t> group = {});

}  // namespace gpumemd
