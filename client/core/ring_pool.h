#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "client/core/ring_client.h"

namespace gpumemd::core {

// A session's rings, one for each call in flight, and their staging. They are opened on demand and
// closed when idle, so an idle client has none. Thread-safe.
class RingPool {
  using Clock = std::chrono::steady_clock;

  struct Entry {
    std::unique_ptr<RingClient> ring;
    std::uint64_t generation = 0;
    std::uint64_t staging_bytes = 0;  // As counted in the pool's sum.
    // When its staging was last used, or if it has none, the ring itself.
    Clock::time_point last_use;
  };

 public:
  static constexpr std::size_t kMaxRings = 32;
  static constexpr std::uint64_t kSmallestStaging = 2 * kMiB;
  static constexpr std::uint64_t kMaxStaging = 256 * kMiB;

  // Exclusive use of one ring, which returns to the pool on destruction. Not thread-safe.
  class Loan {
   public:
    Loan(RingPool& pool, Entry entry) : pool_(&pool), entry_(std::move(entry)) {}
    Loan(Loan&& other) noexcept
        : pool_(std::exchange(other.pool_, nullptr)),
          entry_(std::move(other.entry_)),
          used_staging_(other.used_staging_) {}
    ~Loan() {
      if (pool_ != nullptr) pool_->Return(std::move(entry_), used_staging_);
    }

    RingClient& ring() const { return *entry_.ring; }
    // Gives the ring `size` bytes of staging, a power of two, or less if that much is not
    // available.
    Status EnsureStaging(std::uint64_t size, const WaitLimits& limits);

   private:
    friend class RingPool;

    RingPool* pool_;
    Entry entry_;
    bool used_staging_ = false;
  };

  explicit RingPool(Session& session) : session_(session) {}

  // Takes an idle ring or opens one. Fails, and does not wait, if all kMaxRings are in use.
  StatusOr<Loan> Take(const WaitLimits& limits);
  // After the daemon has refused a ring or staging, the pool does not ask again for 2 s. This ends
  // that pause.
  void ForgetRefusals();

  // Counts a transfer that would fit inside a call, and returns whether such transfers are frequent
  // enough to be worth the cost of setting up staging.
  bool CountSmallTransfer();
  // Gives back the staging that is not in use. Returns whether there was any.
  StatusOr<bool> ReleaseStaging(const WaitLimits& limits);

  // Closes the idle rings, and each that is now in use when it comes back.
  void Reset();

 private:
  struct Refusal {
    bool holds() const { return Clock::now() < until; }

    Status cause;
    Clock::time_point until;
  };

  void Return(Entry entry, bool used_staging);
  // Charges up to `size` bytes of staging to `entry`, in place of its previous charge, and returns
  // how many the pool's limit allows.
  std::uint64_t Reserve(Entry& entry, std::uint64_t size);
  // Removes an entry from the pool's counts. Called with mutex_ held.
  void Forget(const Entry& entry);
  // Runs for as long as there are rings.
  void CloseIdleRings();

  Session& session_;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable emptied_;
  std::vector<Entry> idle_;  // The last is taken first, as its thread in the daemon may still spin.
  std::size_t count_ = 0;    // Idle, in use or being made.
  std::uint64_t staging_bytes_ = 0;
  std::uint64_t generation_ = 0;
  bool closing_idle_ = false;
  Refusal no_ring_;
  Refusal no_staging_;
  Clock::time_point counting_since_;
  int small_transfers_ = 0;  // Asked about since then.
};

}  // namespace gpumemd::core
