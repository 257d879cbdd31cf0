#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "client/core/wait_limits.h"

namespace gpumemd::core {

// Numbers a client's calls, and knows which are still awaited; see `gpumemd-sequence` in
// service.proto. Thread-safe.
class SequenceNumbers {
 public:
  // Each call lists those in flight, and a longer list would not fit gRPC's metadata. Urgent calls
  // may exceed this by as many again.
  static constexpr std::size_t kMaxInFlight = 256;

  struct Call {
    std::uint64_t number;
    std::string metadata;
  };

  // Numbers a new call. Unless it is `urgent`, waits while kMaxInFlight calls are in flight, and
  // returns nothing if that outlasts `wait`.
  std::optional<Call> Begin(std::chrono::milliseconds wait, bool urgent = false);
  // Stops listing the call as awaited. Repeating it is harmless.
  void End(std::uint64_t number);

 private:
  std::mutex mutex_;  // Guards what follows.
  std::condition_variable ended_;
  std::uint64_t last_ = 0;
  std::vector<std::uint64_t> awaited_;
};

// Holds the sequence number of one call, from Begin until End or destruction. After that, the
// numbers of later calls tell the daemon that this one was given up. Not thread-safe.
class AwaitedCall {
 public:
  explicit AwaitedCall(SequenceNumbers& sequence) : sequence_(sequence) {}
  AwaitedCall(const AwaitedCall&) = delete;
  AwaitedCall& operator=(const AwaitedCall&) = delete;
  ~AwaitedCall() { End(); }

  // Takes a number. Waits, within `limits`, while too many calls are in flight.
  Status Begin(const WaitLimits& limits);
  // Takes a number without waiting, in place of the one that it may have.
  void BeginUrgent();
  void End();

  // Zero and empty while it has no number.
  std::uint64_t number() const { return call_ ? call_->number : 0; }
  std::string_view metadata() const { return call_ ? call_->metadata : std::string_view(); }

 private:
  SequenceNumbers& sequence_;
  std::optional<SequenceNumbers::Call> call_;
};

}  // namespace gpumemd::core
