#pragma once

#include <chrono>
#include <functional>

#include "common/base/status.h"

namespace gpumemd::core {

// What ends a wait for the daemon.
struct WaitLimits {
  std::chrono::milliseconds timeout;
  // Unless it is empty, it is asked about every 50 ms and after a signal. An error ends the wait.
  std::function<Status()> go_on = {};
};

}  // namespace gpumemd::core
