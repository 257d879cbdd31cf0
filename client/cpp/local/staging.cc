#include "client/cpp/local/staging.h"

#include <sys/mman.h>

#include "client/cpp/connection.h"
#include "client/cpp/requests.h"
#include "common/executor.h"
#include "common/sleep.h"

namespace gpumemd::internal {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kIdleTime(2000);

void DropHandle(Connection& connection, std::string handle, const Lease& owner) {
  v1::Operation release;
  *release.mutable_release() = ReleaseRequest(std::move(handle));
  connection.drops().Add(std::move(release), owner);
}

}  // namespace

bool Staging::PaysFor(std::uint64_t size) {
  if (size < 16 * kKiB) return false;
  const std::lock_guard lock(mutex_);
  if (!idle_.empty()) return true;
  const auto now = Clock::now();
  small_bytes_ += size;
  const bool enough = small_bytes_ > kSlotBytes / 2;
  if (enough || now - counting_since_ > kIdleTime) {
    counting_since_ = now;
    small_bytes_ = 0;
  }
  return enough;
}

absl::StatusOr<std::unique_ptr<Staging::Slot>> Staging::Take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !idle_.empty() || slots_ < kMaxSlots; });
  if (idle_.empty()) {
    ++slots_;
    lock.unlock();
    auto made = Make();
    if (made.ok()) return made;
    lock.lock();
    --slots_;
    changed_.notify_all();
    changed_.wait(lock, [this] { return !idle_.empty() || slots_ == 0; });
    if (idle_.empty()) return made.status();
  }
  std::unique_ptr<Slot> slot = std::move(idle_.back());
  idle_.pop_back();
  if (slot->lease == &connection_.lease()) return slot;
  lock.unlock();
  Free(std::move(slot));
  return Take();
}

absl::StatusOr<std::unique_ptr<Staging::Slot>> Staging::Make() {
  RETURN_IF_ERROR(connection_.mapper().Descriptors());
  const Lease& lease = connection_.lease();
  v1::AllocateRequest request = AllocateRequest(kSlotBytes, {.pinned = true});
  request.set_staging(true);
  ASSIGN_OR_RETURN(const auto response, connection_.Call<v1::AllocateResponse>(request));
  const std::string& handle = response.buffer().handle();
  const auto mappings = connection_.mapper().Map({handle}, /*writable=*/true);
  if (!mappings.ok()) {
    DropHandle(connection_, handle, lease);
    return mappings.status();
  }
  const Mapping& mapping = mappings->front();
  // A forked child would keep the memory alive, unused.
  ::madvise(mapping.data(), mapping.size(), MADV_DONTFORK);
  ::madvise(mapping.data(), mapping.size(), MADV_POPULATE_WRITE);
  return std::make_unique<Slot>(Slot{&lease, handle, mapping});
}

void Staging::Return(std::unique_ptr<Slot> slot, bool reusable) {
  std::unique_lock lock(mutex_);
  if (!reusable || closed_) {
    lock.unlock();
    Free(std::move(slot));
    return;
  }
  slot->last_used = Clock::now();
  idle_.push_back(std::move(slot));
  changed_.notify_all();
  if (janitor_.joinable()) return;
  auto janitor = StartThread([this](const std::stop_token& stop) {
    while (SleepUnlessStopped(kIdleTime / 2, stop)) FreeIdle(Clock::now() - kIdleTime);
  });
  if (janitor.ok()) janitor_ = *std::move(janitor);  // Or else the next return tries again.
}

void Staging::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const std::jthread janitor = std::move(janitor_);
  lock.unlock();
  FreeIdle(Clock::time_point::max());
}

void Staging::Free(std::unique_ptr<Slot> slot) {
  DropHandle(connection_, slot->handle, *slot->lease);
  slot.reset();
  const std::lock_guard lock(mutex_);
  --slots_;
  changed_.notify_all();
}

void Staging::FreeIdle(Clock::time_point used_before) {
  std::unique_lock lock(mutex_);
  while (!idle_.empty() && idle_.front()->last_used < used_before) {
    std::unique_ptr<Slot> slot = std::move(idle_.front());
    idle_.pop_front();
    lock.unlock();
    Free(std::move(slot));
    lock.lock();
  }
}

}  // namespace gpumemd::internal
