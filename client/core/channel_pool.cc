#include "client/core/channel_pool.h"

#include "client/core/session.h"
#include "gpumemd/core.h"

namespace gpumemd::core {

Status ChannelPool::Use(const Stripe& stripe, const std::function<Status(Channel&)>& use) {
  ASSIGN_OR_RETURN(Entry entry, Take(stripe));
  Status status = use(*entry.channel);
  Return(std::move(entry), /*reusable=*/status.ok());
  return status;
}

void ChannelPool::ForgetRefusal() {
  const std::lock_guard lock(mutex_);
  refused_until_ = {};
}

bool ChannelPool::PaysFor(std::uint64_t size) {
  if (size < GPUMEMD_SMALLEST_STAGED_BYTES) return false;
  const std::lock_guard lock(mutex_);
  if (!idle_.empty()) return true;
  const auto now = Clock::now();
  small_bytes_ += size;
  const bool enough = small_bytes_ > kTransferSlotBytes / 2;
  if (enough || now - counting_since_ > kIdleTime) {
    counting_since_ = now;
    small_bytes_ = 0;
  }
  return enough;
}

void ChannelPool::Reset() {
  std::deque<Entry> closed;  // After the lock.
  const std::lock_guard lock(mutex_);
  ++generation_;
  refused_until_ = {};
  count_ -= idle_.size();
  closed.swap(idle_);
  returned_.notify_all();
  emptied_.notify_all();
}

StatusOr<ChannelPool::Entry> ChannelPool::Take(const Stripe& stripe) {
  std::unique_lock lock(mutex_);
  while (!stripe.stop.stop_requested()) {
    const bool refused = Clock::now() < refused_until_;
    if (!idle_.empty()) {
      Entry entry = std::move(idle_.back());
      idle_.pop_back();
      if (entry.channel->IsOpen()) return entry;
      --count_;
    } else if (!refused && count_ < kMaxChannels) {
      ++count_;
      const std::uint64_t generation = generation_;
      lock.unlock();
      StatusOr<std::unique_ptr<Channel>> made = Channel::Open(session_, with_slots_, stripe);
      if (made.ok()) return Entry{*std::move(made), generation};
      lock.lock();
      --count_;
      returned_.notify_all();
      const Reason reason = made.status().reason();
      if (reason == Reason::kTimeout || reason == Reason::kCancelled) return made.status();
      refusal_ = made.status();
      if (generation == generation_) refused_until_ = Clock::now() + kIdleTime;
    } else if (count_ == 0) {
      return refusal_;
    } else if (returned_.wait_for(lock, kMonitorInterval) == std::cv_status::timeout) {
      lock.unlock();
      stripe.moved(0);
      lock.lock();
    }
  }
  return Error(Reason::kCancelled, "the transfer was stopped");
}

void ChannelPool::Return(Entry entry, bool reusable) {
  const std::lock_guard lock(mutex_);
  if (!reusable || entry.generation != generation_ || !session_.CheckUsable().ok()) {
    --count_;
    returned_.notify_all();
    return;
  }
  entry.last_used = Clock::now();
  idle_.push_back(std::move(entry));
  returned_.notify_one();
  if (!std::exchange(closing_idle_, true)) {
    // If no thread can be started, it runs when one can.
    session_.executor().Run([this] { CloseIdleChannels(); }).IgnoreError();
  }
}

void ChannelPool::CloseIdleChannels() {
  std::unique_lock lock(mutex_);
  while (!emptied_.wait_for(lock, std::chrono::milliseconds(kIdleTime) / 4,
                            [this] { return count_ == 0; })) {
    for (; !idle_.empty() && Clock::now() - idle_.front().last_used >= kIdleTime; --count_) {
      idle_.pop_front();
    }
  }
  closing_idle_ = false;
}

}  // namespace gpumemd::core
