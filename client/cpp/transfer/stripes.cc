#include "client/cpp/transfer/stripes.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>

namespace gpumemd::internal {
namespace {

// One call of RunStripes. The workers share ownership of it, because Execute does not wait for one
// that starts only after the transfer has ended.
class StripedRun : public std::enable_shared_from_this<StripedRun> {
 public:
  StripedRun(const StripePlan& plan, const core::Monitor& monitor,
             const std::function<Status(const Stripe&)>& move)
      : plan_(plan), monitor_(monitor), move_(move) {}

  Status Execute(Executor& executor) {
    const std::uint64_t stripes = (plan_.total_bytes + plan_.stripe_bytes - 1) / plan_.stripe_bytes;
    const int count = static_cast<int>(std::min<std::uint64_t>(plan_.workers, stripes));
    for (int worker = 0; worker < count; ++worker) {
      const Status started =
          executor.Run([self = shared_from_this(), worker] { self->Work(worker); });
      if (!started.ok() && worker == 0) Fail(started);
      if (!started.ok()) break;
    }

    std::unique_lock lock(mutex_);
    while (!finished_.wait_for(lock, core::kPollInterval,
                               [this] { return moving_ == 0 && !MoreToTake(); })) {
      lock.unlock();
      Watch();
      lock.lock();
    }
    // From here on no worker uses what the caller lent.
    closed_ = true;
    if (thrown_) std::rethrow_exception(thrown_);
    return status_;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void Work(int worker) {
    std::unique_lock lock(mutex_);
    while (MoreToTake()) {
      const std::uint64_t offset = std::exchange(next_, next_ + plan_.stripe_bytes);
      ++moving_;
      lock.unlock();
      Move(worker, offset, std::min(plan_.stripe_bytes, plan_.total_bytes - offset));
      lock.lock();
      --moving_;
    }
    if (moving_ == 0) finished_.notify_one();
  }

  void Move(int worker, std::uint64_t offset, std::uint64_t size) noexcept {
    std::uint64_t counted = 0;
    const std::function moved = [&](std::uint64_t bytes) {
      ++progress_reports_;
      if (bytes > counted) done_ += bytes - std::exchange(counted, bytes);
    };
    const Status status = move_({worker, offset, size, stop_.get_token(), moved});
    if (!status.ok()) Fail(status);
    moved(size);
  }

  // Calls the monitor, and fails a transfer that has stalled. Runs on the calling thread.
  void Watch() noexcept {
    if (monitor_ && !stop_.stop_requested() && done_ < plan_.total_bytes) {
      try {
        if (const Status status = monitor_(done_); !status.ok()) Fail(status);
      } catch (...) {
        thrown_ = std::current_exception();
        stop_.request_stop();
      }
    }
    if (std::exchange(reports_seen_, progress_reports_) != progress_reports_)
      last_change_ = Clock::now();
    const auto still = std::chrono::floor<std::chrono::milliseconds>(Clock::now() - last_change_);
    if (still > plan_.stall_timeout) {
      Fail(Error(Reason::kTimeout, "the transfer stood still for {} ms, at {} of {} bytes",
                 plan_.stall_timeout.count(), done_.load(), plan_.total_bytes));
      plan_.on_stall();
    }
  }

  bool MoreToTake() const {
    return !closed_ && !stop_.stop_requested() && next_ < plan_.total_bytes;
  }

  void Fail(const Status& status) {
    {
      const std::lock_guard lock(mutex_);
      status_.Update(status);
    }
    stop_.request_stop();
  }

  const StripePlan& plan_;
  const core::Monitor& monitor_;
  const std::function<Status(const Stripe&)>& move_;
  std::stop_source stop_;
  std::atomic<std::uint64_t> done_ = 0;
  std::atomic<std::uint64_t> progress_reports_ = 0;

  // Only the calling thread uses these.
  Clock::time_point last_change_ = Clock::now();
  std::uint64_t reports_seen_ = 0;
  std::exception_ptr thrown_;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable finished_;
  std::uint64_t next_ = 0;
  int moving_ = 0;
  bool closed_ = false;
  Status status_;
};

}  // namespace

Status RunStripes(Executor& executor, const StripePlan& plan, const core::Monitor& monitor,
                  const std::function<Status(const Stripe&)>& move) {
  return std::make_shared<StripedRun>(plan, monitor, move)->Execute(executor);
}

}  // namespace gpumemd::internal
