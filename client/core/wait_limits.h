#pragma once

#include <chrono>
#include <functional>

#include "common/base/status.h"

namespace gpumemd::core {

// How often a waiting thread calls its StopCheck, or its transfer's Monitor.
inline constexpr std::chrono::milliseconds kPollInterval(50);

// Lets a caller end a wait early. It is called every kPollInterval and after a signal, and the wait
// fails with the error that it returns. It may be empty.
using StopCheck = std::function<Status()>;

// What ends a wait for the daemon.
struct WaitLimits {
  std::chrono::milliseconds timeout;
  StopCheck check_stop = {};
};

// Whether the client gave up a wait, as opposed to the daemon answering with an error.
inline bool IsTimeoutOrCancelled(const Status& failure) {
  return failure.reason() == Reason::kTimeout || failure.reason() == Reason::kCancelled;
}

}  // namespace gpumemd::core
