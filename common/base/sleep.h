#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>

namespace gpumemd {

// Returns false as soon as a stop is requested, and otherwise true after `time`.
inline bool SleepUnlessStopped(std::chrono::milliseconds time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, time,
                                                 [&stop] { return stop.stop_requested(); });
}

}  // namespace gpumemd
