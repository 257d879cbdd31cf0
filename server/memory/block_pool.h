#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "server/memory/block_cache.h"
#include "server/memory/pool_accounts.h"
#include "server/sync/wait.h"

namespace gpumemd::server {

// One device's blocks, pinned or not, up to a limit. Thread-safe.
class BlockPool {
 public:
  struct Taken {
    std::unique_ptr<Block> block;
    bool zero;  // Whether it is known to hold only zeros.
  };

  struct Report {
    std::map<std::string, MemoryUsage> tenants;
    std::uint64_t cached_bytes = 0;
  };

  // How many bytes would have to be freed for an allocation to succeed.
  struct Shortfall {
    std::uint64_t of_tenant = 0;  // By the tenant itself, for its quota.
    std::uint64_t of_pool = 0;    // By anyone.
  };

  // With a `pinner`, that device pins each block.
  BlockPool(std::shared_ptr<Device> device, std::shared_ptr<Device> pinner, std::uint64_t limit);

  Device& device() const { return *device_; }
  bool pinned() const { return pinner_ != nullptr; }
  std::uint64_t limit() const { return limit_; }
  // What a tenant already has beyond its new quota stays.
  void SetQuotas(PoolAccounts::Quotas quotas);
  // The lesser of the limit and the tenant's quota.
  std::uint64_t LimitFor(const std::string& tenant) const;
  // What the tenant's quota still allows. UINT64_MAX if only the pool's limit binds it.
  std::uint64_t QuotaLeftOf(const std::string& tenant) const;

  // A block of at least `size` bytes, charged to `account`. With `fill`, it is a new one.
  absl::StatusOr<Taken> Take(std::uint64_t size, const Account& account, Interrupt interrupt,
                             const Filler& fill = {});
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
  // Whether there is no free block for `size` bytes now, but announced frees may yet bring one.
  bool MayGetFreeBlock(std::uint64_t size) const;
  // Waits for the frees announced so far, and gives all free blocks back to the device.
  absl::Status Reclaim(Interrupt interrupt);

  // Adds `delta` to one figure of a tenant's account.
  void Count(const std::string& tenant, std::uint64_t MemoryUsage::* figure, std::int64_t delta);
  Report report() const;
  // What could still be allocated if there were no limit.
  absl::StatusOr<std::uint64_t> FreeBytes() const;
  absl::StatusOr<Shortfall> ShortfallFor(std::uint64_t size, const std::string& tenant) const;
  // The error that Take gives if there is a shortfall.
  absl::Status ExpectRoom(std::uint64_t size, const std::string& tenant);

 private:
  absl::StatusOr<Taken> Allocate(std::uint64_t size, const Filler& fill);
  std::uint64_t BlockSizeFor(std::uint64_t size) const;
  // An error with the pool's figures, and then the driver's `cause` if there is one.
  absl::Status OutOfMemory(std::uint64_t requested, std::string_view cause = {}) const;

  const std::shared_ptr<Device> device_;
  const std::shared_ptr<Device> pinner_;
  const std::uint64_t limit_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::condition_variable freed_;
  PoolAccounts accounts_;
  std::set<std::uint64_t> pending_frees_;
  std::uint64_t last_free_id_ = 0;
  BlockCache cache_{mutex_, freed_};
};

}  // namespace gpumemd::server
