#include "client/cpp/stripes.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "common/status.h"

namespace gpumemd::internal {
namespace {

class Run {
 public:
  Run(const StripePlan& plan, absl::FunctionRef<absl::Status(const Stripe&)> move)
      : plan_(plan), move_(move) {}

  absl::Status Execute(const Progress& progress) {
    const std::uint64_t stripes = (plan_.total_bytes + plan_.stripe_bytes - 1) / plan_.stripe_bytes;
    const int count = static_cast<int>(std::min<std::uint64_t>(plan_.workers, stripes));
    working_ = count;
    std::vector<std::jthread> workers;
    // Should `progress` throw, the workers stop before they are joined.
    const absl::Cleanup stop_workers = [this] { stop_.request_stop(); };
    const std::stop_callback cancel(
        plan_.stop, [this] { Fail(Error(Reason::kCancelled, "the transfer was stopped")); });
    workers.reserve(count);
    for (int worker = 0; worker < count; ++worker) {
      workers.emplace_back([this, worker] { Work(worker); });
    }
    Watch(progress);
    const std::lock_guard lock(mutex_);
    return status_;
  }

 private:
  void Work(int worker) {
    while (!stop_.stop_requested()) {
      const std::uint64_t offset = next_.fetch_add(plan_.stripe_bytes);
      if (offset >= plan_.total_bytes) break;
      const std::uint64_t size = std::min(plan_.stripe_bytes, plan_.total_bytes - offset);
      std::uint64_t counted = 0;
      const auto moved = [&](std::uint64_t bytes) {
        ++signs_of_life_;
        if (bytes > counted) done_ += bytes - std::exchange(counted, bytes);
      };
      const absl::Status status = move_({worker, offset, size, stop_.get_token(), moved});
      if (!status.ok()) Fail(status);
      moved(size);
    }
    const std::lock_guard lock(mutex_);
    if (--working_ == 0) finished_.notify_one();
  }

  void Watch(const Progress& progress) {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::milliseconds kInterval(50);
    std::uint64_t seen = 0;
    auto last_change = Clock::now();
    std::unique_lock lock(mutex_);
    while (!finished_.wait_for(lock, kInterval, [this] { return working_ == 0; })) {
      lock.unlock();
      if (progress && !stop_.stop_requested()) progress(done_, plan_.total_bytes);
      if (std::exchange(seen, signs_of_life_) != signs_of_life_) last_change = Clock::now();
      if (std::chrono::floor<std::chrono::milliseconds>(Clock::now() - last_change) >
          plan_.stall_timeout) {
        Fail(Error(Reason::kTimeout, "the transfer stood still for {} ms, at {} of {} bytes",
                   plan_.stall_timeout.count(), done_.load(), plan_.total_bytes));
        if (plan_.on_stall) plan_.on_stall();
      }
      lock.lock();
    }
  }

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
  std::atomic<std::uint64_t> next_ = 0;
  std::atomic<std::uint64_t> done_ = 0;
  std::atomic<std::uint64_t> signs_of_life_ = 0;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable finished_;
  int working_ = 0;
  absl::Status status_;
};

}  // namespace

absl::Status RunStripes(const StripePlan& plan, const Progress& progress,
                        absl::FunctionRef<absl::Status(const Stripe&)> move) {
  return Run(plan, move).Execute(progress);
}

}  // namespace gpumemd::internal
