#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>

#include "server/device/device.h"
#include "server/device/wait.h"

namespace gpumemd::server {

// Whom a block is charged to.
struct Account {
  std::string tenant;
  // A tenant's read-only credentials together may reserve only a part of what it may.
  bool read_only = false;
};

// One device's blocks, pinned or not: their limit, their accounts and quotas by tenant, a small
// cache, and the thread that frees them so that no caller has to. Thread-safe.
class BlockPool {
 public:
  // Free blocks are kept only this much and this long, as other programs share the device.
  static constexpr std::uint64_t kCacheBytes = 512 * kMiB;
  static constexpr std::chrono::milliseconds kCacheTime{500};

  struct Taken {
    std::unique_ptr<Block> block;
    bool zero;  // Whether it is known to hold only zeros.
  };

  struct Report {
    std::map<std::string, MemoryUsage> tenants;
    std::uint64_t cached_bytes = 0;
  };

  // The most that each tenant may reserve. One that is not named has only the pool's limit.
  using Quotas = std::map<std::string, std::uint64_t>;

  // With a `pinner`, that device pins each block.
  BlockPool(std::shared_ptr<Device> device, std::shared_ptr<Device> pinner, std::uint64_t limit);

  Device& device() const { return *device_; }
  bool pinned() const { return pinner_ != nullptr; }
  std::uint64_t limit() const { return limit_; }
  // What a tenant already has beyond its new quota stays.
  void SetQuotas(Quotas quotas);
  // The lesser of the limit and the tenant's quota.
  std::uint64_t LimitFor(const std::string& tenant) const;

  // A block of at least `size` bytes, charged to `account`.
  absl::StatusOr<Taken> Take(std::uint64_t size, const Account& account, Interrupt interrupt);
  // Takes over an exported block from an earlier daemon. It is charged to `tenant` whatever its
  // quota, as the memory is in use anyway.
  absl::StatusOr<std::unique_ptr<Block>> Adopt(UniqueFd descriptor, std::uint64_t size,
                                               const std::string& tenant);
  // Charges for an earlier daemon's block that only clients' mappings keep, whatever the limit.
  // The result stands for it, and cannot reach its memory.
  std::unique_ptr<Block> AdoptUnreachable(std::uint64_t size, const std::string& tenant);

  // A block that was `exported` is never used again: a client may still reach it.
  void Return(std::unique_ptr<Block> block, const Account& account, bool exported);

  // Memory that nobody refers to any more, but that queued work still uses, is announced here, so
  // that an allocation can wait for it. The result identifies it to EndFree.
  std::uint64_t BeginFree();
  void EndFree(std::uint64_t id);
  // Waits for the frees announced so far, and gives all free blocks back to the device.
  absl::Status Reclaim(Interrupt interrupt);

  // Adds `delta` to one figure of a tenant's account.
  void Count(const std::string& tenant, std::uint64_t MemoryUsage::* figure, std::int64_t delta);
  Report report() const;
  // What could still be allocated if there were no limit.
  absl::StatusOr<std::uint64_t> FreeBytes() const;

 private:
  using Clock = std::chrono::steady_clock;

  struct FreeBlock {
    std::unique_ptr<Block> block;
    Clock::time_point expiry;
  };

  absl::StatusOr<Taken> Allocate(std::uint64_t size);
  absl::Status OutOfMemory(std::uint64_t requested) const;
  // Frees blocks as they expire, until `stop`.
  void Reap(const std::stop_token& stop);

  // These are called with mutex_ held.
  absl::Status OverQuota(const std::string& tenant, std::uint64_t requested) const;
  std::uint64_t QuotaOf(const std::string& tenant) const;
  absl::Status AdmitReader(const std::string& tenant, std::uint64_t block_size);
  std::uint64_t Unreserved() const { return limit_ - std::min(reserved_bytes_, limit_); }
  void Reserve(const Account& account, std::int64_t delta);
  std::unique_ptr<Block> TakeCached(std::uint64_t size);
  // Hands the oldest cached blocks to the reaper, until at most `keep` bytes are left.
  void Evict(std::uint64_t keep);

  const std::shared_ptr<Device> device_;
  const std::shared_ptr<Device> pinner_;
  const std::uint64_t limit_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::condition_variable freed_;
  std::condition_variable_any reaper_needed_;
  std::map<std::string, MemoryUsage> tenants_;
  std::map<std::string, std::uint64_t> readers_bytes_;  // By tenant.
  Quotas quotas_;
  std::uint64_t reserved_bytes_ = 0;
  std::deque<FreeBlock> cache_;  // Oldest first.
  std::uint64_t cached_bytes_ = 0;
  std::deque<std::unique_ptr<Block>> doomed_;
  std::uint64_t doomed_bytes_ = 0;  // Ever handed to the reaper.
  std::uint64_t reaped_bytes_ = 0;  // Ever freed by it.
  std::set<std::uint64_t> pending_frees_;
  std::uint64_t last_free_id_ = 0;

  std::jthread reaper_;
};

}  // namespace gpumemd::server
