#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "server/device/device.h"
#include "server/sync/wait.h"

namespace gpumemd::server {

// A fixed number of pinned buffers, through which bytes pass between GPUs and pageable memory.
// Thread-safe. Its slots keep it alive.
//
// No client can starve the others: a slot from Take is held only while bytes are copied, never
// while waiting. At most half of the slots wait for clients, and at most 3/8 for files.
class StagingPool : public std::enable_shared_from_this<StagingPool> {
 public:
  // The bus idles for some microseconds between two copies, which at half this size costs 4%.
  static constexpr std::uint64_t kSlotBytes = 4 * kMiB;
  static constexpr std::uint64_t kPoolBytes = 256 * kMiB;

  // Goes back to the pool when destroyed.
  struct Slot {
    std::byte* data() const { return address.host(); }

    BlockAddress address;
    // The pool keeps the slot from others until this is done.
    std::shared_ptr<Event> in_use_until;
  };

  // `block` is pinned, and holds at least four slots.
  explicit StagingPool(std::unique_ptr<Block> block);

  // Waits while all slots are in use.
  absl::StatusOr<std::shared_ptr<Slot>> Take(Interrupt interrupt);
  // Takes a slot that may be held while waiting for a client. Null if too many are held that way.
  absl::StatusOr<std::shared_ptr<Slot>> Lend(Interrupt interrupt);
  // Takes a slot that may be held while a file is read. Null if none comes free within `timeout`.
  std::shared_ptr<Slot> TakeForFile(std::chrono::milliseconds timeout);

 private:
  // Takes one of the free slots, out of `share` if that is not null. Gives up the lock.
  std::shared_ptr<Slot> TakeFree(std::unique_lock<std::mutex>& lock, std::size_t* share);
  void Return(Slot slot, std::size_t* share);

  const std::unique_ptr<Block> block_;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable returned_;
  std::deque<Slot> free_;  // In the order of their return.
  std::size_t left_for_clients_;
  std::size_t left_for_files_;
};

}  // namespace gpumemd::server
