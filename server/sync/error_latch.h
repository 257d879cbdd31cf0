#pragma once

#include <mutex>
#include <stop_token>
#include <utility>

#include "absl/status/status.h"

namespace gpumemd::server {

// Keeps the first error that it is given. Thread-safe.
class ErrorLatch {
 public:
  void Update(const absl::Status& status) {
    if (status.ok()) return;
    {
      const std::lock_guard lock(mutex_);
      status_.Update(status);
    }
    tripped_.request_stop();
  }

  absl::Status status() const {
    if (!tripped_.stop_requested()) return absl::OkStatus();
    const std::lock_guard lock(mutex_);
    return status_;
  }

  // Returns the error and makes room for the next.
  absl::Status Take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(status_, absl::OkStatus());
  }

  // Stopped by the first error ever.
  std::stop_token tripped() const { return tripped_.get_token(); }

 private:
  mutable std::mutex mutex_;
  absl::Status status_;
  std::stop_source tripped_;
};

}  // namespace gpumemd::server
