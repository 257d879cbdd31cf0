// Reconnecting after the daemon has restarted.

#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "client/cpp/session/calls.h"
#include "common/status.h"
#include "gpumemd/bundle.h"

namespace gpumemd::internal {

class Connection;
class Lease;

// The buffers that a connection's bundles gave out, so that a new lease can open them again.
// Thread-safe.
class OpenedBundles {
 public:
  // `lease` was the connection's before the bundle was opened.
  void Remember(const Bundle& bundle, const Lease& lease);
  // Gives each buffer of an earlier lease a new handle, or the reason why there is none. What one
  // call leaves undone, the next does.
  absl::Status Reopen(const std::shared_ptr<Connection>& connection);

 private:
  struct Entry;

  std::mutex reopening_;  // Held by Reopen, and guards each entry's lease.

  std::mutex mutex_;                             // Guards what follows.
  std::vector<std::shared_ptr<Entry>> entries_;  // Some may have no buffer left.
  std::size_t sweep_at_ = 0;
};

// Opens a bundle without reconnecting, and registers it with the connection's OpenedBundles.
absl::StatusOr<Bundle> OpenAndRemember(const std::shared_ptr<Connection>& connection,
                                       std::string_view name);
// Opens a bundle without reconnecting or registering it.
absl::StatusOr<Bundle> OpenOnce(const std::shared_ptr<Connection>& connection,
                                std::string_view name);

// If `failure` may come of a restart, reconnects within `timeout`, by default the client's own, and
// returns how that went. Otherwise returns `failure`. A lease that merely ended stays so: an admin
// may have ended it, and the program should know.
absl::Status Recover(const std::shared_ptr<Connection>& connection, const absl::Status& failure,
                     std::optional<std::chrono::milliseconds> timeout = {},
                     const std::stop_token& stop = {});

// Reconnects if the daemon has restarted. Calls that change a name do this beforehand, because they
// cannot be repeated afterwards: the first try may have taken effect before the restart.
absl::Status RecoverFirst(const std::shared_ptr<Connection>& connection,
                          const CallOptions& options = {});

// Calls `action`. If that fails because of a restart, reconnects and calls it once more, so it must
// be safe to repeat.
template <typename Action>
auto Recovering(const std::shared_ptr<Connection>& connection, const Action& action)
    -> decltype(action()) {
  auto result = action();
  if (result.ok()) return result;
  RETURN_IF_ERROR(Recover(connection, StatusOf(result)));
  return action();
}

}  // namespace gpumemd::internal
