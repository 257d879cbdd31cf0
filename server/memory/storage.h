#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "server/memory/arena.h"
#include "server/memory/write_watch.h"

namespace gpumemd::server {

// Bytes on one device, zero when first seen, and the rules for writing to them. Thread-safe.
class Storage : public std::enable_shared_from_this<Storage> {
 public:
  // While one exists, its storage stays alive and cannot be sealed.
  using Writer = std::shared_ptr<void>;

  // `staging` says under which figure of the usage it is counted.
  static absl::StatusOr<std::shared_ptr<Storage>> Create(std::shared_ptr<Arena> arena,
                                                         std::uint64_t size, bool staging,
                                                         std::shared_ptr<Budget> budget,
                                                         Timeline& timeline, Interrupt interrupt);
  // Sealed storage with the bytes of an adopted allocation, which is null if the size is 0.
  static std::shared_ptr<Storage> Adopt(std::shared_ptr<Arena> arena,
                                        std::shared_ptr<Allocation> allocation, std::uint64_t size,
                                        bool staging);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  Device& device() const { return arena_->pool()->device(); }
  const std::shared_ptr<BlockPool>& pool() const { return arena_->pool(); }
  bool pinned() const { return arena_->pool()->pinned(); }
  bool staging() const { return staging_; }
  std::uint64_t size() const { return size_; }
  // Null if the size is 0.
  const std::shared_ptr<Allocation>& allocation() const { return allocation_; }
  Fence zeroed() const { return allocation_ ? allocation_->zeroed() : nullptr; }

  // Unless the storage is sealed, calls `submit` to queue a write, and remembers that write.
  absl::StatusOr<Fence> SubmitWrite(ByteRange range,
                                    absl::FunctionRef<absl::StatusOr<Fence>()> submit);
  // Admits a writer that works outside any queue, unless the storage is sealed. A mapping gives an
  // empty range, as only its client knows when it writes.
  absl::StatusOr<Writer> OpenWriter(ByteRange range);

  // Tells `watch` of the writers that are open, and for as long as it lives of each new write.
  void Watch(const std::shared_ptr<WriteWatch>& watch);

  // Waits for the zeroing and the queued writes that were accepted so far, from any lease.
  absl::Status AwaitWrites(Interrupt interrupt) const;
  // Refuses all further writes. Fails if a Writer exists. Seals are counted, so that one failed
  // publish does not undo another's.
  absl::Status Seal();
  void Unseal();
  bool sealed() const;

  // Count the clients that have a handle to it or a mapping of it.
  void AddUser() const { ++users_; }
  void RemoveUser() const;
  bool in_use() const { return users_ > 0; }
  // When a user last let go.
  std::chrono::steady_clock::time_point released() const { return released_; }

  // Charges the storage's own bookkeeping to the budget of `owner` from now on.
  void ChargeTo(const Charge& owner);

  // Makes View::Anchor wait until the result is destroyed. Null if the storage is anchored.
  std::shared_ptr<void> BeginMove();

  // Says that this sealed storage's bytes are now also those of `successor`, to which all who
  // hold it should change over. View::Current does so.
  void MoveTo(std::shared_ptr<Storage> successor);

 private:
  friend class View;

  Storage(std::shared_ptr<Arena> arena, std::shared_ptr<Allocation> allocation, std::uint64_t size,
          bool staging, Charge charge);

  void Count(std::int64_t delta);
  // Called with mutex_ held.
  void NoteWrite(ByteRange range);

  const std::shared_ptr<Arena> arena_;
  const std::shared_ptr<Allocation> allocation_;
  const std::uint64_t size_;
  const bool staging_;
  mutable std::atomic<std::uint32_t> users_ = 0;
  mutable std::atomic<std::chrono::steady_clock::time_point> released_{
      std::chrono::steady_clock::time_point::min()};

  mutable std::mutex mutex_;  // Guards what follows.
  Charge charge_;
  int seals_ = 0;
  int anchors_ = 0;
  bool moving_ = false;
  std::list<ByteRange> writers_;
  std::vector<std::weak_ptr<WriteWatch>> watches_;
  std::vector<Fence> writes_;  // The last of each queue.
  std::shared_ptr<Storage> successor_;
};

// A range of a storage, and the right to write to it or not.
class View {
 public:
  explicit View(std::shared_ptr<Storage> storage)
      : storage_(std::move(storage)), size_(storage_->size()) {}

  const std::shared_ptr<Storage>& storage() const { return storage_; }
  Device& device() const { return storage_->device(); }
  std::uint64_t offset() const { return offset_; }
  std::uint64_t size() const { return size_; }
  ByteRange range() const { return {offset_, offset_ + size_}; }
  // Whether this view may write. A sealed storage refuses writes all the same.
  bool writable() const { return writable_; }
  // The address has no block if the storage is empty.
  BlockAddress address() const;

  // A part of this view. `action` starts the error message.
  absl::StatusOr<View> Slice(std::uint64_t offset, std::optional<std::uint64_t> size,
                             std::string_view action) const;
  // Like Slice, but fails unless the view is writable and its storage is not sealed.
  absl::StatusOr<View> WritableSlice(std::uint64_t offset, std::optional<std::uint64_t> size,
                                     std::string_view action) const;
  View ReadOnly() const;
  // The same bytes, wherever their storage has moved.
  View Current() const;
  // Waits out a move, becomes Current, and keeps the storage from moving while the result lives.
  absl::StatusOr<std::shared_ptr<void>> Anchor(Interrupt interrupt);

 private:
  std::shared_ptr<Storage> storage_;
  std::uint64_t offset_ = 0;
  std::uint64_t size_;
  bool writable_ = true;
};

}  // namespace gpumemd::server
