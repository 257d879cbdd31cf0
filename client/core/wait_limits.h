#pragma once

#include <chrono>
#include <functional>

#include "common/base/status.h"

namespace gpumemd::core {

// How often a waiting thread calls its StopCheck, or its transfer's Monitor.
inline constexpr std::chrono::milliseconds kPollInterval(50);

// What ends a wait for the daemon.
struct WaitLimits {
  std::chrono::milliseconds timeout;
  // Unless it is empty, it is asked about every 50 ms and after a signal. An error ends the wait.
  std::function<Status()> go_on = {};
};

// Whether a failure is that of a wait which was given up, and not an answer of the daemon.
inline bool EndedWait(const Status& failure) {
  return failure.reason() == Reason::kTimeout || failure.reason() == Reason::kCancelled;
}

}  // namespace gpumemd::core
