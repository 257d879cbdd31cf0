#include "server/transport/grpc/cancellation_watch.h"

#include <algorithm>
#include <chrono>

#include "common/base/sleep.h"

namespace gpumemd::server {

void CancellationWatch::Wait(const CallContext& context, const std::stop_token& stop) {
  std::stop_source done;
  const std::stop_callback on_stop(stop, [&done] { done.request_stop(); });
  std::unique_lock lock(mutex_);
  const auto entry = waiters_.insert(waiters_.end(), {context, done});
  lock.unlock();
  while (SleepUnlessStopped(std::chrono::hours(1), done.get_token())) {
  }
  lock.lock();
  waiters_.erase(entry);
}

void CancellationWatch::Run(const std::stop_token& stop) {
  constexpr std::size_t kShortestPauseMs = 100;
  std::size_t count = 0;
  while (
      SleepUnlessStopped(std::chrono::milliseconds(std::max(kShortestPauseMs, 2 * count)), stop)) {
    const std::lock_guard lock(mutex_);
    for (Waiter& waiter : waiters_) {
      if (waiter.context.IsCancelled()) waiter.done.request_stop();
    }
    count = waiters_.size();
  }
}

}  // namespace gpumemd::server
