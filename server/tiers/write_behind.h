#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "server/tiers/context.h"

namespace gpumemd::server {

// Gives bundles their disk copies in the background, one at a time. It holds up neither an eviction
// nor an unpublish: it stops, and goes on with what there is then. Thread-safe.
class WriteBehind {
 public:
  explicit WriteBehind(const TierContext& context) : context_(context) {}

  // Schedules every bundle that lacks a disk copy. Without a state folder, this class does nothing.
  absl::Status Start();
  // Waits briefly for the bundles that have no source to be written, and logs those that were not.
  void Stop();

  void Add(const BundleTable::Key& key) { Schedule(key, {}); }

 private:
  using Clock = std::chrono::steady_clock;

  void Schedule(const BundleTable::Key& key, Clock::duration delay);
  void Run(const std::stop_token& stop);
  // Fails with kAbandoned if the bundle has changed meanwhile.
  absl::Status Write(const BundleTable::Key& key, const std::stop_token& stop);

  const TierContext& context_;

  std::atomic<bool> stopping_ = false;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable_any added_;
  std::map<BundleTable::Key, Clock::time_point> due_;  // The earliest goes first.

  std::jthread writer_;
};

}  // namespace gpumemd::server
