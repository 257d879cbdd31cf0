#include "server/memory/storage.h"

#include "common/base/range.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

absl::Status SealedError() {
  return Error(Reason::kReadOnly, "the buffer's storage was published, and so is read-only");
}

}  // namespace

absl::StatusOr<std::shared_ptr<Storage>> Storage::Create(std::shared_ptr<Arena> arena,
                                                         std::uint64_t size, bool staging,
                                                         std::shared_ptr<Budget> budget,
                                                         Timeline& timeline, Interrupt interrupt) {
  // With its allocation, and its entries in an arena and a holder.
  constexpr std::uint64_t kStorageBytes = 512;
  Charge charge(std::move(budget));
  RETURN_IF_ERROR(charge.Add(kStorageBytes));
  std::shared_ptr<Allocation> allocation;
  if (size > 0) {
    ASSIGN_OR_RETURN(allocation, arena->Allocate(size, timeline, interrupt));
  }
  return std::shared_ptr<Storage>(
      new Storage(std::move(arena), std::move(allocation), size, staging, std::move(charge)));
}

std::shared_ptr<Storage> Storage::Adopt(std::shared_ptr<Arena> arena,
                                        std::shared_ptr<Allocation> allocation, std::uint64_t size,
                                        bool staging) {
  std::shared_ptr<Storage> storage(
      new Storage(std::move(arena), std::move(allocation), size, staging, Charge()));
  storage->seals_ = 1;
  return storage;
}

Storage::Storage(std::shared_ptr<Arena> arena, std::shared_ptr<Allocation> allocation,
                 std::uint64_t size, bool staging, Charge charge)
    : arena_(std::move(arena)),
      allocation_(std::move(allocation)),
      size_(size),
      staging_(staging),
      charge_(std::move(charge)) {
  Count(static_cast<std::int64_t>(size_));
}

Storage::~Storage() {
  if (allocation_) allocation_->AnnounceFree();
  Count(-static_cast<std::int64_t>(size_));
}

void Storage::Count(std::int64_t delta) {
  arena_->pool()->Count(arena_->tenant(),
                        staging_ ? &MemoryUsage::staging_bytes : &MemoryUsage::used_bytes, delta);
}

absl::StatusOr<Fence> Storage::SubmitWrite(ByteRange range,
                                           absl::FunctionRef<absl::StatusOr<Fence>()> submit) {
  const std::lock_guard lock(mutex_);
  if (seals_ > 0) return SealedError();
  NoteWrite(range);
  ASSIGN_OR_RETURN(Fence write, submit());
  std::erase_if(writes_, [&write](const Fence& earlier) { return write->Covers(*earlier); });
  writes_.push_back(write);
  return write;
}

absl::StatusOr<Storage::Writer> Storage::OpenWriter(ByteRange range) {
  const std::lock_guard lock(mutex_);
  if (seals_ > 0) return SealedError();
  NoteWrite(range);
  const auto entry = writers_.insert(writers_.end(), range);
  return Writer(this, [self = shared_from_this(), entry](void*) {
    const std::lock_guard lock(self->mutex_);
    self->writers_.erase(entry);
  });
}

void Storage::Watch(const std::shared_ptr<WriteWatch>& watch) {
  const std::lock_guard lock(mutex_);
  for (const ByteRange& range : writers_) watch->NoteWrite(range);
  std::erase_if(watches_, [](const auto& earlier) { return earlier.expired(); });
  watches_.push_back(watch);
}

void Storage::NoteWrite(ByteRange range) {
  for (const auto& weak : watches_) {
    if (const auto watch = weak.lock()) watch->NoteWrite(range);
  }
}

absl::Status Storage::AwaitWrites(Interrupt interrupt) const {
  std::unique_lock lock(mutex_);
  const std::vector<Fence> writes = writes_;
  lock.unlock();
  for (const Fence& write : writes) RETURN_IF_ERROR(Await(write, interrupt));
  return Await(zeroed(), interrupt);
}

absl::Status Storage::Seal() {
  const std::lock_guard lock(mutex_);
  if (std::ranges::any_of(writers_, &ByteRange::end)) {
    return Error(Reason::kBusy, "its storage has an open upload; publish once that has ended");
  }
  if (!writers_.empty()) {
    return Error(Reason::kBusy, "its storage has a writable mapping; end that, or publish a copy");
  }
  ++seals_;
  return absl::OkStatus();
}

void Storage::Unseal() {
  const std::lock_guard lock(mutex_);
  --seals_;
}

bool Storage::sealed() const {
  const std::lock_guard lock(mutex_);
  return seals_ > 0;
}

void Storage::RemoveUser() const {
  released_ = std::chrono::steady_clock::now();
  --users_;
}

void Storage::ChargeTo(const Charge& owner) {
  const std::lock_guard lock(mutex_);
  charge_.MoveToBudgetOf(owner);
}

std::shared_ptr<void> Storage::BeginMove() {
  const std::lock_guard lock(mutex_);
  if (anchors_ > 0 || moving_) return nullptr;
  moving_ = true;
  return {this, [self = shared_from_this()](void*) {
            const std::lock_guard lock(self->mutex_);
            self->moving_ = false;
          }};
}

void Storage::MoveTo(std::shared_ptr<Storage> successor) {
  const std::lock_guard lock(mutex_);
  successor_ = std::move(successor);
}

BlockAddress View::address() const {
  return storage_->allocation() ? storage_->allocation()->address() + offset_ : BlockAddress();
}

absl::StatusOr<View> View::Slice(std::uint64_t offset, std::optional<std::uint64_t> size,
                                 std::string_view action) const {
  ASSIGN_OR_RETURN(const Range range, Range::Within(size_, offset, size, action));
  View slice = *this;
  slice.offset_ += range.offset();
  slice.size_ = range.size();
  return slice;
}

absl::StatusOr<View> View::WritableSlice(std::uint64_t offset, std::optional<std::uint64_t> size,
                                         std::string_view action) const {
  if (storage_->sealed()) return SealedError();
  if (!writable_) return Error(Reason::kReadOnly, "{} needs a writable handle", action);
  return Slice(offset, size, action);
}

View View::Current() const {
  View view = *this;
  while (true) {
    std::unique_lock lock(view.storage_->mutex_);
    std::shared_ptr<Storage> successor = view.storage_->successor_;
    if (!successor) return view;
    lock.unlock();
    view.storage_ = std::move(successor);
  }
}

absl::StatusOr<std::shared_ptr<void>> View::Anchor(Interrupt interrupt) {
  RETURN_IF_ERROR(PollUntil(interrupt, [this] {
    *this = Current();
    const std::lock_guard lock(storage_->mutex_);
    if (storage_->moving_ || storage_->successor_) return false;
    ++storage_->anchors_;
    return true;
  }));
  return std::shared_ptr<void>(storage_.get(), [storage = storage_](void*) {
    const std::lock_guard lock(storage->mutex_);
    --storage->anchors_;
  });
}

View View::ReadOnly() const {
  View view = *this;
  view.writable_ = false;
  return view;
}

}  // namespace gpumemd::server
