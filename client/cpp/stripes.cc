#include "client/cpp/stripes.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "common/status.h"

namespace gpumemd::internal {
namespace {

// Shared with the workers, as nobody waits for one that wakes only when all is done.
class Run : public std::enable_shared_from_this<Run> {
 public:
  Run(const StripePlan& plan, absl::FunctionRef<absl::Status(const Stripe&)> move)
      : plan_(plan), move_(move) {}

  absl::Status Execute(Executor& executor, const Progress& progress) {
    const std::uint64_t stripes = (plan_.total_bytes + plan_.stripe_bytes - 1) / plan_.stripe_bytes;
    const int count = static_cast<int>(std::min<std::uint64_t>(plan_.workers, stripes));
    const bool watching = progress || plan_.stall_timeout;
    {
      const absl::Cleanup close = [this] { Close(); };  // Also if `progress` throws.
      const std::stop_callback cancel(
          plan_.stop, [this] { Fail(Error(Reason::kCancelled, "the transfer was stopped")); });
      for (int worker = watching ? 0 : 1; worker < count; ++worker) {
        const absl::Status started =
            executor.Run([self = shared_from_this(), worker] { self->Work(worker); });
        if (!started.ok() && worker == 0) Fail(started);
        if (!started.ok()) break;
      }
      if (!watching) Work(0);
      Watch(progress);
    }
    const std::lock_guard lock(mutex_);
    return status_;
  }

 private:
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
    const auto moved = [&](std::uint64_t bytes) {
      ++signs_of_life_;
      if (bytes > counted) done_ += bytes - std::exchange(counted, bytes);
    };
    const absl::Status status = move_({worker, offset, size, stop_.get_token(), moved});
    if (!status.ok()) Fail(status);
    moved(size);
  }

  void Watch(const Progress& progress) {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::milliseconds kInterval(50);
    std::uint64_t seen = 0;
    auto last_change = Clock::now();
    std::unique_lock lock(mutex_);
    while (!finished_.wait_for(lock, kInterval, [this] { return moving_ == 0 && !MoreToTake(); })) {
      lock.unlock();
      if (progress && !stop_.stop_requested()) progress(done_, plan_.total_bytes);
      if (std::exchange(seen, signs_of_life_) != signs_of_life_) last_change = Clock::now();
      const auto still = std::chrono::floor<std::chrono::milliseconds>(Clock::now() - last_change);
      if (plan_.stall_timeout && still > *plan_.stall_timeout) {
        Fail(Error(Reason::kTimeout, "the transfer stood still for {} ms, at {} of {} bytes",
                   plan_.stall_timeout->count(), done_.load(), plan_.total_bytes));
        if (plan_.on_stall) plan_.on_stall();
      }
      lock.lock();
    }
  }

  // After this no worker uses what the caller lent: the plan, and the function that moves.
  void Close() {
    stop_.request_stop();
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [this] { return moving_ == 0; });
  }

  bool MoreToTake() const { return !stop_.stop_requested() && next_ < plan_.total_bytes; }

  void Fail(const absl::Status& status) {
    {
      const std::lock_guard lock(mutex_);
      status_.Update(status);
    }
    stop_.request_stop();
  }

  const StripePlan& plan_;
  const absl::FunctionRef<absl::Status(const Stripe&)> move_;
  std::stop_source stop_;
  std::atomic<std::uint64_t> done_ = 0;
  std::atomic<std::uint64_t> signs_of_life_ = 0;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable finished_;
  std::uint64_t next_ = 0;
  int moving_ = 0;
  absl::Status status_;
};

}  // namespace

absl::Status RunStripes(Executor& executor, const StripePlan& plan, const Progress& progress,
                        absl::FunctionRef<absl::Status(const Stripe&)> move) {
  return std::make_shared<Run>(plan, move)->Execute(executor, progress);
}

}  // namespace gpumemd::internal
