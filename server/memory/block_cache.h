#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "server/device/device.h"

namespace gpumemd::server {

// A pool's free blocks: a few that are kept for reuse, and the thread that gives the others back to
// the device so that no caller has to. Its methods need the pool's mutex held.
class BlockCache {
 public:
  // Free blocks are kept only this much and this long, as other programs share the device.
  static constexpr std::uint64_t kCapacityBytes = 512 * kMiB;
  static constexpr std::chrono::milliseconds kLifetime{500};

  // Both must outlive this. `freed` is notified of each block that has gone.
  BlockCache(std::mutex& mutex, std::condition_variable& freed);

  bool Has(std::uint64_t size) const;
  // Null if there is none of just that size.
  std::unique_ptr<Block> Take(std::uint64_t size);
  void Put(std::unique_ptr<Block> block, bool reusable);
  // Starts to free the oldest blocks, until at most `keep` bytes are left.
  void Evict(std::uint64_t keep);

  // What the thread has ever been given to free, and what it has freed of that.
  std::uint64_t evicted_bytes() const { return evicted_bytes_; }
  std::uint64_t freed_bytes() const { return freed_bytes_; }
  // All that still takes room on the device.
  std::uint64_t held_bytes() const { return cached_bytes_ + evicted_bytes_ - freed_bytes_; }

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    std::unique_ptr<Block> block;
    Clock::time_point expiry;
  };

  void Free(std::unique_ptr<Block> block);
  void Reap(const std::stop_token& stop);

  std::mutex& mutex_;
  std::condition_variable& freed_;
  std::condition_variable_any reaper_needed_;
  std::deque<Entry> cache_;  // Oldest first.
  std::deque<std::unique_ptr<Block>> evicted_;
  std::uint64_t cached_bytes_ = 0;
  std::uint64_t evicted_bytes_ = 0;
  std::uint64_t freed_bytes_ = 0;
  std::jthread reaper_;
};

}  // namespace gpumemd::server
