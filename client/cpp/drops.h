#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "gpumemd/v1/batch.pb.h"

namespace gpumemd::internal {

class Connection;
class Lease;

// The releases that a connection's destructors make. They never fail and never wait long: what
// cannot be sent now goes once the daemon answers again. Thread-safe.
class Drops {
 public:
  explicit Drops(Connection& connection) : connection_(connection) {}

  // What an earlier lease owned needs none.
  void Add(v1::Operation release, const Lease& owner);
  // Runs `body`, and then sends the drops that it made together.
  void Group(absl::FunctionRef<void()> body);

  // Sends the unsent ones. Even with none that is a call, and so renews the lease.
  void Flush() { Send({}); }
  // Whether there is any reason to Flush now that the daemon has answered another call.
  bool overdue();
  // Whether the daemon failed to answer the last time.
  bool unanswered() const { return unanswered_; }
  // For when the lease is about to be replaced.
  void Clear();

 private:
  void Send(std::vector<v1::Operation> drops);
  void Keep(const std::vector<v1::Operation>& drops);

  Connection& connection_;
  std::atomic<bool> unanswered_ = false;

  std::mutex mutex_;  // Guards unsent_.
  std::vector<v1::Operation> unsent_;
};

}  // namespace gpumemd::internal
