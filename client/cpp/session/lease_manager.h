#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "client/cpp/session/lease.h"

namespace gpumemd::internal {

class Connection;

// Opens a connection's lease, keeps it alive, and replaces it when it has ended. Thread-safe.
class LeaseManager {
 public:
  explicit LeaseManager(Connection& connection) : connection_(connection) {}

  // Null before the first Open. It stays valid for as long as this object, so its address
  // identifies it.
  const Lease* current() const { return current_; }

  // Opens a lease, and makes it the current one.
  absl::Status Open();
  // Waits up to `timeout` for a daemon to answer, and opens a new lease if the current one has
  // ended.
  absl::Status ReplaceIfEnded(std::chrono::milliseconds timeout, const std::stop_token& stop);
  // Ends the lease. The connection must be closed to new calls.
  absl::Status Close();

 private:
  absl::Status TryToReplace();
  void RenewUntil(const std::stop_token& stop, std::chrono::milliseconds interval);

  Connection& connection_;
  std::atomic<const Lease*> current_ = nullptr;

  std::mutex mutex_;                            // Guards what follows.
  std::vector<std::unique_ptr<Lease>> leases_;  // All that there have been.
  std::jthread renewer_;                        // For TCP.
};

}  // namespace gpumemd::internal
