#pragma once

#include <condition_variable>
#include <mutex>
#include <set>
#include <stop_token>

#include "server/catalogue/bundle_table.h"

namespace gpumemd::server {

// The names that the daemon loads by itself: which have begun to follow another daemon's, and which
// are failing. Thread-safe.
class BackgroundLoads {
 public:
  using Keys = std::set<BundleTable::Key>;

  void NoteFollowing(const BundleTable::Key& key) {
    const std::lock_guard lock(mutex_);
    following_.insert(key);
    noted_.notify_all();
  }
  // Waits for some that were noted since the last call. Empty after a stop.
  Keys TakeFollowing(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    noted_.wait(lock, stop, [this] { return !following_.empty(); });
    return stop.stop_requested() ? Keys() : std::exchange(following_, {});
  }

  void SetFailing(const BundleTable::Key& key, bool failing) {
    const std::lock_guard lock(mutex_);
    if (failing) {
      failing_.insert(key);
    } else {
      failing_.erase(key);
    }
  }
  std::size_t CountFailing() const {
    const std::lock_guard lock(mutex_);
    return failing_.size();
  }

 private:
  mutable std::mutex mutex_;  // Guards what follows.
  std::condition_variable_any noted_;
  Keys following_;
  Keys failing_;
};

}  // namespace gpumemd::server
