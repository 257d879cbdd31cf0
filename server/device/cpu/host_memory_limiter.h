#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/base/host.h"
#include "common/size.h"

namespace gpumemd::server {

// Refuses host memory that the host or the cgroup does not have available. The kernel would not
// refuse it: it would kill a process to find the pages. Thread-safe.
class HostMemoryLimiter {
 public:
  // Left for the daemon's heap, and for what other processes take between two readings.
  static constexpr std::uint64_t kHeadroomBytes = 64 * kMiB;
  static constexpr std::uint64_t kStepBytes = 32 * kMiB;

  // One reading serves all allocations that it has room for, during `max_age`.
  explicit HostMemoryLimiter(
      std::function<AvailableMemory()> read = [] { return AvailableHostMemory(); },
      std::chrono::milliseconds max_age = std::chrono::milliseconds(10))
      : read_(std::move(read)), max_age_(max_age) {}

  // Reserves `size` bytes, and has `commit` take them from the kernel one step at a time. Fails
  // with kOutOfMemory at once if they are not available, or later if other processes take them.
  // A step has kStepBytes for each of the `threads` that `commit` uses.
  absl::Status Commit(
      std::uint64_t size,
      absl::FunctionRef<absl::Status(std::uint64_t offset, std::uint64_t length)> commit,
      std::uint64_t threads = 1);

  // The most that Commit would accept now.
  std::uint64_t AvailableBytes();

 private:
  using Clock = std::chrono::steady_clock;

  // These are called with mutex_ held.
  void Refresh();
  std::uint64_t UnreservedBytes() const;
  bool HasRoomFor(std::uint64_t size);

  const std::function<AvailableMemory()> read_;
  const std::chrono::milliseconds max_age_;

  std::mutex mutex_;  // Guards what follows.
  // The last reading, less what was committed since.
  AvailableMemory available_{};
  Clock::time_point expiry_;
  // Promised to calls of Commit, and not yet taken from the kernel.
  std::uint64_t reserved_bytes_ = 0;
};

}  // namespace gpumemd::server
