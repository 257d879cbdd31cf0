#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/statusor.h"
#include "common/size.h"
#include "gpumemd/mapping.h"

namespace gpumemd::internal {

class Connection;
class Lease;

// Pinned buffers of the daemon's, mapped here, through which a local client's bytes pass. They are
// made as they are needed and given back when idle. Thread-safe.
class Staging {
 public:
  static constexpr std::uint64_t kSlotBytes = 8 * kMiB;
  static constexpr std::size_t kMaxSlots = 256 * kMiB / kSlotBytes;

  struct Slot {
    const Lease* lease;
    std::string handle;
    Mapping mapping;
    std::chrono::steady_clock::time_point last_used;
  };

  explicit Staging(Connection& connection) : connection_(connection) {}

  // Whether a transfer that would fit inside a call should take a slot all the same. Making one
  // costs more than a few such transfers gain, so that waits until they come in numbers.
  bool PaysFor(std::uint64_t size);
  // Waits for a slot if no more can be made. Fails only if there is none at all.
  absl::StatusOr<std::unique_ptr<Slot>> Take();
  // A slot that a failed call may still be using must not be `reusable`.
  void Return(std::unique_ptr<Slot> slot, bool reusable);
  // Gives back the idle slots, and from then on each one that is returned.
  void Close();

 private:
  absl::StatusOr<std::unique_ptr<Slot>> Make();
  void Free(std::unique_ptr<Slot> slot);
  void FreeIdle(std::chrono::steady_clock::time_point used_before);

  Connection& connection_;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable changed_;
  std::deque<std::unique_ptr<Slot>> idle_;  // Longest idle first.
  std::size_t slots_ = 0;                   // Idle, in use or being made.
  bool closed_ = false;
  std::chrono::steady_clock::time_point counting_since_;
  std::uint64_t small_bytes_ = 0;  // Asked about since then.
  std::jthread janitor_;
};

}  // namespace gpumemd::internal
