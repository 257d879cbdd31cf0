#include "server/memory/staging_pool.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {

StagingPool::StagingPool(std::unique_ptr<Block> block)
    : block_(std::move(block)),
      left_for_clients_(block_->size() / kSlotBytes / 2),
      left_for_files_(left_for_clients_ * 3 / 4) {
  for (std::uint64_t offset = 0; offset < block_->size(); offset += kSlotBytes) {
    free_.push_back({{block_.get(), offset}, nullptr});
  }
}

absl::StatusOr<std::shared_ptr<StagingPool::Slot>> StagingPool::Take(Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(returned_, lock, interrupt, [this] { return !free_.empty(); }));
  return TakeFree(lock, nullptr);
}

absl::StatusOr<std::shared_ptr<StagingPool::Slot>> StagingPool::Lend(Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(returned_, lock, interrupt, [this] { return !free_.empty(); }));
  return left_for_clients_ == 0 ? nullptr : TakeFree(lock, &left_for_clients_);
}

std::shared_ptr<StagingPool::Slot> StagingPool::TakeForFile(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  const auto available = [this] { return !free_.empty() && left_for_files_ > 0; };
  return returned_.wait_for(lock, timeout, available) ? TakeFree(lock, &left_for_files_) : nullptr;
}

std::shared_ptr<StagingPool::Slot> StagingPool::TakeFree(std::unique_lock<std::mutex>& lock,
                                                         std::size_t* share) {
  if (share != nullptr) --*share;
  // The idle slot that was used last is the likeliest to be in a CPU's cache.
  const auto idle = std::find_if(free_.rbegin(), free_.rend(), [](const Slot& slot) {
    return !slot.in_use_until || slot.in_use_until->Done().value_or(true);
  });
  const bool busy = idle == free_.rend();
  const auto chosen = busy ? free_.begin() : std::next(idle).base();
  std::shared_ptr<Slot> slot(new Slot(std::move(*chosen)),
                             [self = shared_from_this(), share](Slot* held) {
                               self->Return(std::move(*std::unique_ptr<Slot>(held)), share);
                             });
  free_.erase(chosen);
  lock.unlock();

  // A failure is the previous user's to report.
  if (busy) Await(*slot->in_use_until).IgnoreError();
  slot->in_use_until = nullptr;
  return slot;
}

void StagingPool::Return(Slot slot, std::size_t* share) {
  const std::lock_guard lock(mutex_);
  free_.push_back(std::move(slot));
  if (share != nullptr) ++*share;
  returned_.notify_all();
}

}  // namespace gpumemd::server
