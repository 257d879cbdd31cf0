#pragma once

#include <memory>
#include <mutex>

namespace gpumemd::server {

// A value that one thread replaces while others go on using what they got. Thread-safe.
template <typename T>
class Latest {
 public:
  // Null before the first Set.
  std::shared_ptr<const T> Get() const {
    const std::lock_guard lock(mutex_);
    return value_;
  }

  void Set(T value) {
    auto replacement = std::make_shared<const T>(std::move(value));
    const std::lock_guard lock(mutex_);
    value_.swap(replacement);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const T> value_;
};

}  // namespace gpumemd::server
