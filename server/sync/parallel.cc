#include "server/sync/parallel.h"

#include <atomic>
#include <thread>
#include <vector>

#include "common/base/executor.h"
#include "common/status.h"
#include "server/sync/error_latch.h"

namespace gpumemd::server {

absl::Status InParallel(int workers, std::uint64_t count,
                        absl::FunctionRef<absl::Status(int, std::uint64_t, Interrupt)> step,
                        Interrupt interrupt) {
  ErrorLatch failure;
  std::atomic<std::uint64_t> next = 0;
  std::mutex mutex;
  std::condition_variable ended;
  std::size_t ended_count = 0;

  const auto stop = [&failure] { return failure.status(); };
  const auto work = [&](int worker) {
    for (std::uint64_t index = next++; index < count && stop().ok(); index = next++) {
      failure.Update(step(worker, index, stop));
    }
    const std::lock_guard lock(mutex);
    ++ended_count;
    ended.notify_one();
  };
  {
    std::vector<std::jthread> threads;
    for (int worker = 0; worker < workers && threads.size() < count; ++worker) {
      auto thread = StartThread([&work, worker](const std::stop_token&) { work(worker); });
      if (!thread.ok() && threads.empty()) return thread.status();
      if (!thread.ok()) break;
      threads.push_back(*std::move(thread));
    }
    std::unique_lock lock(mutex);
    failure.Update(
        WaitUntil(ended, lock, interrupt, [&] { return ended_count == threads.size(); }));
  }
  return failure.status();
}

}  // namespace gpumemd::server
