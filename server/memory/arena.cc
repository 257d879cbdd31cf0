#include "server/memory/arena.h"

#include <algorithm>
#include <random>

#include "common/status.h"

namespace gpumemd::server {
namespace {

// Larger allocations get a block of their own.
constexpr std::uint64_t kSmallBytes = kBlockBytes / 2;

constexpr std::chrono::microseconds kNewBlockTime(100);

// Queues the zeroing of `size` bytes from the start of `allocation`.
absl::StatusOr<Fence> Zero(Device& device, const std::shared_ptr<Allocation>& allocation,
                           std::uint64_t size, Timeline& timeline) {
  return timeline.Submit(device, {.issue =
                                      [allocation, size](Stream& stream) {
                                        return stream.Memset(allocation->address(), size, 0, 1);
                                      },
                                  .slow = IsSlow(device, size),
                                  .needs = {allocation->zeroed()}});
}

}  // namespace

absl::StatusOr<std::shared_ptr<Allocation>> Arena::Allocate(std::uint64_t size, Timeline& timeline,
                                                            Interrupt interrupt) {
  return Reclaiming(size, [&] { return TryAllocate(size, timeline, interrupt); }, interrupt);
}

absl::StatusOr<std::shared_ptr<Allocation>> Arena::AllocateBlock(std::uint64_t size,
                                                                 Interrupt interrupt,
                                                                 const Filler& fill) {
  const auto allocate = [&]() -> absl::StatusOr<std::shared_ptr<Allocation>> {
    ASSIGN_OR_RETURN(BlockPool::Taken taken, pool_->Take(size, account_, interrupt, fill));
    return AddSlab({.block = std::move(taken.block), .closed = true}, size);
  };
  return Reclaiming(size, allocate, interrupt);
}

absl::StatusOr<std::shared_ptr<Allocation>> Arena::Reclaiming(
    std::uint64_t size, absl::FunctionRef<absl::StatusOr<std::shared_ptr<Allocation>>()> allocate,
    Interrupt interrupt) {
  auto allocation = allocate();
  const bool out_of_memory = ReasonOf(allocation.status()) == Reason::kOutOfMemory;
  if (!out_of_memory || size > pool_->LimitFor(tenant())) return allocation;
  RETURN_IF_ERROR(pool_->Reclaim(interrupt));
  return allocate();
}

absl::StatusOr<std::shared_ptr<Allocation>> Arena::TryAllocate(std::uint64_t size,
                                                               Timeline& timeline,
                                                               Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  const auto best = size <= kSmallBytes ? gaps_.lower_bound({size, nullptr, 0}) : gaps_.end();
  if (best == gaps_.end()) {
    lock.unlock();
    return AllocateInNewBlock(size, timeline, interrupt);
  }
  size = RoundUp(size, kAlignment);
  const Gap gap = *best;
  Slab& slab = *gap.slab;
  RemoveGap(gap);
  AddGap({gap.size - size, &slab, gap.offset + size});
  ++slab.allocations;
  // A client that maps the block can write anywhere in it.
  const bool used_before = slab.exported || gap.offset < slab.never_used_from;
  slab.never_used_from = std::max(slab.never_used_from, gap.offset + size);
  auto allocation = std::make_shared<Allocation>(shared_from_this(), slab, gap.offset, size);
  allocation->zeroed_ = slab.zeroed;
  lock.unlock();

  if (used_before) {
    ASSIGN_OR_RETURN(allocation->zeroed_, Zero(pool_->device(), allocation, size, timeline));
  }
  return allocation;
}

absl::StatusOr<std::shared_ptr<Allocation>> Arena::AllocateInNewBlock(std::uint64_t size,
                                                                      Timeline& timeline,
                                                                      Interrupt interrupt) {
  // When a client allocates and releases in a loop, the block that it last released is still being
  // zeroed. Waiting briefly for that block is faster than having the driver make a new one.
  const auto end = std::chrono::steady_clock::now() + kNewBlockTime;
  while (!pool_->device().is_cpu() && pool_->MayGetFreeBlock(size) && !timeline.Idle() &&
         std::chrono::steady_clock::now() < end) {
  }
  ASSIGN_OR_RETURN(BlockPool::Taken taken, pool_->Take(size, account_, interrupt));
  const std::uint64_t block_size = taken.block->size();
  size = size <= kSmallBytes ? RoundUp(size, kAlignment) : block_size;
  auto allocation = AddSlab({.block = std::move(taken.block), .never_used_from = size}, size);
  Slab& slab = allocation->slab_;
  if (!taken.zero) {
    ASSIGN_OR_RETURN(allocation->zeroed_, Zero(pool_->device(), allocation, block_size, timeline));
  }
  // Only now may others use the rest of the block.
  const std::lock_guard lock(mutex_);
  slab.zeroed = allocation->zeroed_;
  AddGap({block_size - size, &slab, size});
  return allocation;
}

std::shared_ptr<Allocation> Arena::Adopt(std::unique_ptr<Block> block, std::uint64_t block_name) {
  return AddSlab({.block = std::move(block), .exported = true, .closed = true, .name = block_name},
                 0);
}

std::shared_ptr<Allocation> Arena::AddSlab(Slab slab, std::uint64_t size) {
  auto owned = std::make_unique<Slab>(std::move(slab));
  Slab& added = *owned;
  added.allocations = 1;
  const std::lock_guard lock(mutex_);
  slabs_.emplace(&added, std::move(owned));
  return std::make_shared<Allocation>(shared_from_this(), added, 0, size);
}

void Arena::Free(Slab& slab, std::uint64_t offset, std::uint64_t size, bool reusable) {
  const std::lock_guard lock(mutex_);
  if (--slab.allocations == 0) {
    RemoveAllGaps(slab);
    pool_->Return(std::move(slab.block), account_, slab.exported);
    slabs_.erase(&slab);
    return;
  }
  if (!reusable) return;

  if (const auto next = slab.gaps.find(offset + size); next != slab.gaps.end()) {
    size += next->second;
    RemoveGap({next->second, &slab, next->first});
  }
  if (const auto next = slab.gaps.upper_bound(offset); next != slab.gaps.begin()) {
    if (const auto [start, length] = *std::prev(next); start + length == offset) {
      offset = start;
      size += length;
      RemoveGap({length, &slab, start});
    }
  }
  AddGap({size, &slab, offset});
}

void Arena::MarkExported(Slab& slab, bool close) {
  const std::lock_guard lock(mutex_);
  if (close) {
    slab.closed = true;
    RemoveAllGaps(slab);
  }
  if (std::exchange(slab.exported, true)) return;
  std::random_device random;
  slab.name = std::uniform_int_distribution<std::uint64_t>(1)(random);
  pool_->Count(tenant(), &MemoryUsage::exported_bytes,
               static_cast<std::int64_t>(slab.block->size()));
}

void Arena::RemoveAllGaps(Slab& slab) {
  for (const auto& [offset, size] : std::exchange(slab.gaps, {})) {
    gaps_.erase({size, &slab, offset});
  }
}

void Arena::AddGap(Gap gap) {
  if (gap.size == 0 || gap.slab->closed) return;
  gaps_.insert(gap);
  gap.slab->gaps.emplace(gap.offset, gap.size);
}

void Arena::RemoveGap(Gap gap) {
  gaps_.erase(gap);
  gap.slab->gaps.erase(gap.offset);
}

std::shared_ptr<Allocation> Allocation::AdoptRange(std::uint64_t offset, std::uint64_t size) {
  const std::lock_guard lock(arena_->mutex_);
  ++slab_.allocations;
  return std::make_shared<Allocation>(arena_, slab_, offset, size);
}

std::uint64_t Allocation::block_name() const {
  const std::lock_guard lock(arena_->mutex_);
  return slab_.name;
}

std::uint64_t Allocation::allocations_in_block() const {
  const std::lock_guard lock(arena_->mutex_);
  return slab_.allocations;
}

Allocation::~Allocation() {
  arena_->Free(slab_, offset_, size_, /*reusable=*/!kept_);
  if (free_id_ != 0) arena_->pool()->EndFree(free_id_);
}

}  // namespace gpumemd::server
