#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "server/sync/wait.h"
#include "server/tenancy/tenant.h"

namespace gpumemd::server {

// What is going on with one version of a bundle, whatever tier it is in. Thread-safe.
class Activity : public std::enable_shared_from_this<Activity> {
 public:
  using Clock = std::chrono::steady_clock;
  // Each of these lasts while its result lives.
  using Guard = std::shared_ptr<void>;

  // Keeps the bundle from leaving its tier for a lower one.
  Guard Pin();
  bool pinned() const { return pins_ > 0; }
  // Calls `demote` unless the bundle is pinned, and keeps it from being pinned meanwhile.
  absl::Status UnlessPinned(absl::FunctionRef<absl::Status()> demote);

  // Marks the bundle as waking. Null while another thread is allocating or filling its memory.
  Guard TryBeginWake();
  bool waking() const { return waking_; }

  // Says that somebody waits for its workers to let go of it.
  Guard MarkRecalled() { return ScopedIncrement(recalls_); }
  bool recalled() const { return recalls_ > 0; }
  // Says that it is waking, and has its memory or is just taking it.
  Guard MarkFilling() { return ScopedIncrement(fills_); }
  bool filling() const { return fills_ > 0; }

  void Touch(Clock::time_point when) { last_use_ = std::max(last_use_.load(), when); }
  Clock::time_point last_use() const { return last_use_; }
  TierCounters& counters() { return counters_; }

 private:
  Guard ScopedIncrement(std::atomic<int>& count);

  std::atomic<int> pins_ = 0;
  std::atomic<int> recalls_ = 0;
  std::atomic<int> fills_ = 0;
  std::atomic<Clock::time_point> last_use_{Clock::time_point::min()};  // Until the table has it.
  std::atomic<bool> waking_ = false;
  TierCounters counters_;

  std::mutex demotion_mutex_;  // Held to add a pin, and during UnlessPinned.
};

}  // namespace gpumemd::server
