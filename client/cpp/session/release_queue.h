#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "gpumemd/v1/batch.pb.h"

namespace gpumemd::internal {

class Connection;
class Lease;

// Sends the releases that no caller waits for: those of destructors, and the cleanup after failed
// calls. They never fail and never block for long. What cannot be sent now joins a backlog, which a
// thread retries until the daemon has it. Each release is safe to repeat. Thread-safe.
class ReleaseQueue {
 public:
  explicit ReleaseQueue(Connection& connection) : connection_(connection) {}

  // Sends a release, at once or with its Group. Does nothing if `owner` is not the current lease.
  void Add(v1::Operation release, const Lease& owner);
  // Runs `body`, and then sends the releases that it made together.
  void Group(absl::FunctionRef<void()> body);
  // Adds to the backlog without waiting for the daemon. It takes effect after every call that was
  // given up before now has stopped.
  void Defer(v1::Operation cleanup, const Lease& owner);

  // Whether there is any reason to Flush before the next call.
  bool overdue() const { return unanswered_ || has_backlog_; }
  // Sends the backlog. Even with none that is a call, and so renews the lease.
  void Flush(const std::stop_token& stop);
  // Whether the daemon failed to answer the last time.
  bool unanswered() const { return unanswered_; }
  // Drops the backlog, whose lease is about to be replaced.
  void Clear();
  // Ends the thread for good.
  void Close();

 private:
  // How many of a batch's operations need not be sent again. None if the call must be retried.
  std::optional<int> Settled(const absl::Status& status, const v1::BatchRequest& request,
                             const v1::BatchResponse& response);
  void Send(std::vector<v1::Operation> releases);
  // Returns whether all of it arrived. No timeout means for as long as the daemon lives.
  bool SendBacklog(std::optional<std::chrono::milliseconds> timeout, const std::stop_token& stop);
  void AddToBacklog(std::vector<v1::Operation> releases);
  void RetryUntil(const std::stop_token& stop);

  Connection& connection_;
  std::atomic<bool> unanswered_ = false;
  std::atomic<bool> has_backlog_ = false;

  std::mutex mutex_;  // Guards what follows, and changes of has_backlog_.
  std::condition_variable_any backlog_grew_;
  // By arrival. A release stays while it is being sent, so that no later call overtakes it.
  std::map<std::uint64_t, v1::Operation> backlog_;
  std::uint64_t arrivals_ = 0;
  bool closed_ = false;
  std::jthread retrier_;  // Started by the first backlog.
};

}  // namespace gpumemd::internal
