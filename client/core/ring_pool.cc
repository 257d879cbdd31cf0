#include "client/core/ring_pool.h"

#include <algorithm>
#include <bit>

#include "client/core/session.h"

namespace gpumemd::core {

namespace {

constexpr std::chrono::seconds kIdleTime(2);
constexpr std::chrono::seconds kPauseAfterRefusal(2);

}  // namespace

Status RingPool::Loan::EnsureStaging(std::uint64_t size, const WaitLimits& limits) {
  used_staging_ = true;
  if (ring().staging().size() >= size) return OkStatus();
  std::unique_lock lock(pool_->mutex_);
  if (const Refusal& refusal = pool_->no_staging_; refusal.holds()) {
    return ring().staging().empty() ? refusal.cause : OkStatus();
  }
  lock.unlock();

  size = pool_->Reserve(entry_, size);
  if (size == ring().staging().size()) return OkStatus();
  while (true) {
    Status status = ring().Stage(size, limits);
    if (status.ok() || IsTimeoutOrCancelled(status)) return status;
    lock.lock();
    pool_->no_staging_ = {status, Clock::now() + kPauseAfterRefusal};
    lock.unlock();
    const bool less_may_do = status.reason() == Reason::kOutOfMemory && size > kSmallestStaging;
    size = pool_->Reserve(entry_, less_may_do ? size / 2 : 0);
    if (size == 0) return status;
  }
}

StatusOr<RingPool::Loan> RingPool::Take(const WaitLimits& limits) {
  std::unique_lock lock(mutex_);
  if (!idle_.empty()) {
    Loan loan(*this, std::move(idle_.back()));
    idle_.pop_back();
    return loan;
  }
  if (no_ring_.holds()) return no_ring_.cause;
  if (count_ == kMaxRings) {
    return Error(Reason::kLimitExceeded, "all of the client's {} rings are in use", kMaxRings);
  }
  ++count_;
  Loan loan(*this, {.generation = generation_});  // Takes the count back, unless it gets a ring.
  lock.unlock();
  StatusOr<std::unique_ptr<RingClient>> opened = RingClient::Open(session_, limits);
  if (opened.ok()) {
    loan.entry_.ring = *std::move(opened);
    return loan;
  }
  const std::lock_guard refused(mutex_);
  if (!IsTimeoutOrCancelled(opened.status()) && loan.entry_.generation == generation_) {
    no_ring_ = {opened.status(), Clock::now() + kPauseAfterRefusal};
  }
  return opened.status();
}

void RingPool::ForgetRefusals() {
  const std::lock_guard lock(mutex_);
  no_ring_ = no_staging_ = {};
}

bool RingPool::CountSmallTransfer() {
  constexpr int kEnough = 16;
  constexpr std::chrono::seconds kWithin(2);
  const std::lock_guard lock(mutex_);
  if (const auto now = Clock::now(); now - counting_since_ > kWithin) {
    counting_since_ = now;
    small_transfers_ = 0;
  }
  small_transfers_ = std::min(small_transfers_ + 1, kEnough);
  return small_transfers_ == kEnough;
}

StatusOr<bool> RingPool::ReleaseStaging(const WaitLimits& limits) {
  RETURN_IF_ERROR(session_.CheckUsable());
  std::vector<Loan> staged;
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::partition(idle_, std::logical_not(), &Entry::staging_bytes);
    for (Entry& entry : found) staged.emplace_back(*this, std::move(entry));
    idle_.erase(found.begin(), found.end());
  }
  for (Loan& loan : staged) {
    const Status status = loan.ring().Stage(Reserve(loan.entry_, 0), limits);
    if (IsTimeoutOrCancelled(status)) return status;
  }
  return !staged.empty();
}

void RingPool::Reset() {
  std::vector<Entry> closed;  // After the lock.
  const std::lock_guard lock(mutex_);
  ++generation_;
  no_ring_ = no_staging_ = {};
  closed.swap(idle_);
  for (const Entry& entry : closed) Forget(entry);
}

void RingPool::Return(Entry entry, bool used_staging) {
  const auto now = Clock::now();
  if (used_staging || entry.staging_bytes == 0) entry.last_use = now;
  const bool spent = !entry.ring || entry.ring->hung_up() || entry.ring->abandoned() ||
                     now - entry.last_use >= kIdleTime;
  const std::lock_guard lock(mutex_);
  if (spent || entry.generation != generation_ || !session_.CheckUsable().ok()) {
    Forget(entry);
    return;
  }
  idle_.push_back(std::move(entry));
  if (!std::exchange(closing_idle_, true)) {
    // If no thread can be started, it runs when one can.
    session_.executor().Run([this] { CloseIdleRings(); }).IgnoreError();
  }
}

std::uint64_t RingPool::Reserve(Entry& entry, std::uint64_t size) {
  // Each ring can always have the smallest.
  constexpr std::uint64_t kShared = kMaxStaging - (kMaxRings * kSmallestStaging);
  const std::lock_guard lock(mutex_);
  staging_bytes_ -= entry.staging_bytes;
  const std::uint64_t left = kShared - std::min(staging_bytes_, kShared);
  const std::uint64_t most =
      std::max({std::bit_floor(left), kSmallestStaging, entry.staging_bytes});
  entry.staging_bytes = std::min(size, most);
  staging_bytes_ += entry.staging_bytes;
  return entry.staging_bytes;
}

void RingPool::Forget(const Entry& entry) {
  staging_bytes_ -= entry.staging_bytes;
  if (--count_ == 0) emptied_.notify_all();
}

void RingPool::CloseIdleRings() {
  std::unique_lock lock(mutex_);
  while (!emptied_.wait_for(lock, std::chrono::milliseconds(kIdleTime) / 4,
                            [this] { return count_ == 0; })) {
    std::erase_if(idle_, [this, now = Clock::now()](const Entry& entry) {
      const bool expired = now - entry.last_use >= kIdleTime;
      if (expired) Forget(entry);
      return expired;
    });
  }
  closing_idle_ = false;
}

}  // namespace gpumemd::core
