#include "server/memory/staging_pool.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {

StagingPool::StagingPool(std::unique_ptr<Block> block)
    : block_(std::move(block)), lendable_(block_->size() / kSlotBytes / 2) {
  for (std::uint64_t offset = 0; offset < block_->size(); offset += kSlotBytes) {
    free_.push_back({block_->data() + offset, nullptr});
  }
}

absl::StatusOr<std::shared_ptr<StagingPool::Slot>> StagingPool::Take(Interrupt interrupt) {
  return TakeSlot(/*lend=*/false, interrupt);
}

absl::StatusOr<std::shared_ptr<StagingPool::Slot>> StagingPool::Lend(Interrupt interrupt) {
  return TakeSlot(/*lend=*/true, interrupt);
}

absl::StatusOr<std::shared_ptr<StagingPool::Slot>> StagingPool::TakeSlot(bool lend,
                                                                         Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(returned_, lock, interrupt, [this] { return !free_.empty(); }));
  if (lend && lendable_ == 0) return nullptr;
  if (lend) --lendable_;

  // The idle slot that was used last is the likeliest to be in a CPU's cache.
  const auto idle = std::find_if(free_.rbegin(), free_.rend(), [](const Slot& slot) {
    return !slot.in_use_until || slot.in_use_until->Done().value_or(true);
  });
  const bool busy = idle == free_.rend();
  const auto chosen = busy ? free_.begin() : std::next(idle).base();
  std::shared_ptr<Slot> slot(new Slot(std::move(*chosen)),
                             [self = shared_from_this(), lend](Slot* held) {
                               self->Return(std::move(*std::unique_ptr<Slot>(held)), lend);
                             });
  free_.erase(chosen);
  lock.unlock();

  // A failure is the previous user's to report.
  if (busy) Await(*slot->in_use_until).IgnoreError();
  slot->in_use_until = nullptr;
  return slot;
}

void StagingPool::Return(Slot slot, bool lent) {
  const std::lock_guard lock(mutex_);
  free_.push_back(std::move(slot));
  if (lent) ++lendable_;
  returned_.notify_all();
}

}  // namespace gpumemd::server
