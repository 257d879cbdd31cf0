#pragma once

#include <atomic>
#include <chrono>
#include <optional>

#include "absl/status/status.h"
#include "server/sync/wait.h"

namespace gpumemd::server {

struct RetryPolicy {
  // How long a server may be silent. The pauses between attempts scale with it.
  std::chrono::milliseconds timeout;
  std::atomic<std::uint64_t>& retries;
};

// Paces the attempts at one thing. Reason::kUnreachable stands for any failure that may pass. Not
// thread-safe.
class Backoff {
 public:
  explicit Backoff(const RetryPolicy& policy) : policy_(policy) {}

  // Returns when it is time to try again. Otherwise returns `failure`, as Reason::kSourceFailed if
  // the attempts have run out.
  absl::Status Pause(const absl::Status& failure, Interrupt interrupt);
  // Says that the server has throttled the last attempt, for `time` or else for a while. That uses
  // up no attempt.
  void NoteThrottled(std::chrono::milliseconds time) { throttled_for_ = time; }
  // The count begins anew, and the next attempt comes at once.
  void NoteProgress() { failures_ = -1, throttled_ = {}; }

 private:
  const RetryPolicy policy_;
  int failures_ = 0;
  std::optional<std::chrono::milliseconds> throttled_for_;
  std::chrono::milliseconds throttled_{};
};

}  // namespace gpumemd::server
