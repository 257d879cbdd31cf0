#pragma once

#include <atomic>
#include <compare>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "server/memory/block_pool.h"
#include "server/ordering/timeline.h"

namespace gpumemd::server {

class Allocation;

// One lease's share of a pool. Small allocations are packed into shared blocks, best fit first;
// the blocks of two arenas never mix. Thread-safe. Its allocations keep it alive.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  static constexpr std::uint64_t kAlignment = 256;

  // `lease` is the number of the lease that allocates here, or 0 for none.
  Arena(std::shared_ptr<BlockPool> pool, Account account, std::uint64_t lease = 0)
      : pool_(std::move(pool)), account_(std::move(account)), lease_(lease) {}

  const std::shared_ptr<BlockPool>& pool() const { return pool_; }
  const std::string& tenant() const { return account_.tenant; }

  // `size` is positive. Zeroing is queued on `timeline`; a block is zeroed whole before its first
  // use.
  absl::StatusOr<std::shared_ptr<Allocation>> Allocate(std::uint64_t size, Timeline& timeline,
                                                       Interrupt interrupt);
  // A whole block, of which Allocation::AdoptRange then hands out the ranges. Without `fill` it
  // may be a used one, of which the caller must write or zero all that a client will see.
  absl::StatusOr<std::shared_ptr<Allocation>> AllocateBlock(std::uint64_t size, Interrupt interrupt,
                                                            const Filler& fill = {});
  // Takes over a block that the pool has adopted, with its name. The result holds the block but
  // none of its bytes: see Allocation::AdoptRange.
  std::shared_ptr<Allocation> Adopt(std::unique_ptr<Block> block, std::uint64_t block_name);

 private:
  friend class Allocation;

  // A block in use. All but `block` is guarded by the arena's mutex.
  struct Slab {
    std::unique_ptr<Block> block;
    Fence zeroed;
    std::uint64_t allocations = 0;
    bool exported = false;
    bool closed = false;                          // Nothing new is placed in it: it has no gaps.
    std::uint64_t name = 0;                       // Once it is exported.
    std::uint64_t never_used_from = 0;            // Bytes from here on are still zero.
    std::map<std::uint64_t, std::uint64_t> gaps;  // Sizes by offset.
  };

  struct Gap {
    std::uint64_t size;
    Slab* slab;
    std::uint64_t offset;
    auto operator<=>(const Gap&) const = default;
  };

  // Waits for pending frees before it reports that memory has run out.
  absl::StatusOr<std::shared_ptr<Allocation>> Reclaiming(
      std::uint64_t size, absl::FunctionRef<absl::StatusOr<std::shared_ptr<Allocation>>()> allocate,
      Interrupt interrupt);
  absl::StatusOr<std::shared_ptr<Allocation>> TryAllocate(std::uint64_t size, Timeline& timeline,
                                                          Interrupt interrupt);
  absl::StatusOr<std::shared_ptr<Allocation>> AllocateInNewBlock(std::uint64_t size,
                                                                 Timeline& timeline,
                                                                 Interrupt interrupt);
  std::shared_ptr<Allocation> AddSlab(Slab slab, std::uint64_t size);
  void Free(Slab& slab, std::uint64_t offset, std::uint64_t size, bool reusable);
  void MarkExported(Slab& slab, bool close);
  // These are called with mutex_ held.
  void AddGap(Gap gap);
  void RemoveGap(Gap gap);
  void RemoveAllGaps(Slab& slab);

  const std::shared_ptr<BlockPool> pool_;
  const Account account_;
  const std::uint64_t lease_;

  std::mutex mutex_;  // Guards what follows.
  std::map<Slab*, std::unique_ptr<Slab>> slabs_;
  std::set<Gap> gaps_;
};

// Owns a range of a block. Queued work holds this, while everything else holds the Storage that
// wraps it, so that memory can be known to be on its way out.
class Allocation {
 public:
  Allocation(std::shared_ptr<Arena> arena, Arena::Slab& slab, std::uint64_t offset,
             std::uint64_t size)
      : arena_(std::move(arena)), slab_(slab), offset_(offset), size_(size) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  Block& block() const { return *slab_.block; }
  BlockAddress address() const { return {&block(), offset_}; }
  std::uint64_t offset() const { return offset_; }
  // Every use must come after this.
  const Fence& zeroed() const { return zeroed_; }

  // Says that the client of `lease` can reach the block. Unless that is the arena's own lease,
  // nothing new is ever placed in it.
  void MarkMapped(std::uint64_t lease) {
    arena_->MarkExported(slab_, /*close=*/lease != arena_->lease_);
  }

  // Says that a keeper may hand this range to a later daemon, even after it is freed, so that
  // nothing new is ever placed in it.
  void MarkKept() {
    kept_ = true;
    arena_->MarkExported(slab_, /*close=*/false);
  }

  // Random, and always the same. Zero until the block has been mapped or kept.
  std::uint64_t block_name() const;

  // How many allocations its block has, with this one.
  std::uint64_t allocations_in_block() const;

  // Owns a range of the same block, from Adopt or AllocateBlock, with the bytes that it has.
  std::shared_ptr<Allocation> AdoptRange(std::uint64_t offset, std::uint64_t size);
  const std::shared_ptr<Arena>& arena() const { return arena_; }
  // Says that only queued work holds this now, so that an allocation can wait for its memory.
  void AnnounceFree() { free_id_ = arena_->pool()->BeginFree(); }

 private:
  friend class Arena;

  const std::shared_ptr<Arena> arena_;
  Arena::Slab& slab_;
  const std::uint64_t offset_;
  const std::uint64_t size_;
  Fence zeroed_;
  std::uint64_t free_id_ = 0;
  std::atomic<bool> kept_ = false;
};

// Whether a memset or copy of `size` bytes is a slow Operation on `device`.
inline bool IsSlow(const Device& device, std::uint64_t size) {
  return size > 256 * kKiB && device.is_cpu();
}

}  // namespace gpumemd::server
