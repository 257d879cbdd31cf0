#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/core/wait_limits.h"

namespace gpumemd::core {

// Numbers a client's calls, and knows which are still awaited; see `gpumemd-sequence` in
// service.proto. Thread-safe.
class SequenceNumbers {
 public:
  // More would not fit gRPC's metadata. There is room for as many urgent calls again.
  static constexpr std::size_t kMaxInFlight = 256;

  struct Call {
    std::uint64_t number;
    std::string metadata;
  };

  // Waits while too many calls are in flight, unless it is `urgent`. Nothing if that outlasts
  // `wait`.
  std::optional<Call> Begin(std::chrono::milliseconds wait, bool urgent = false);
  // The same, with an error for a wait that ends early.
  StatusOr<Call> BeginWithin(const WaitLimits& limits);
  // The call counts as given up from now on. Repeating it is harmless.
  void End(std::uint64_t number);

 private:
  std::mutex mutex_;  // Guards what follows.
  std::condition_variable ended_;
  std::uint64_t last_ = 0;
  std::vector<std::uint64_t> awaited_;
};

}  // namespace gpumemd::core
