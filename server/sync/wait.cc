#include "server/sync/wait.h"

#include <algorithm>
#include <thread>

#include "common/status.h"

namespace gpumemd::server {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr auto kInterruptInterval = 20ms;
// A small copy takes less than this, and a yield would delay the news of it.
constexpr auto kBusyTime = 15us;
constexpr auto kSpinTime = 200us;
constexpr Clock::duration kLongestPause = 200us;

}  // namespace

absl::Status WaitUntil(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                       Interrupt interrupt, absl::FunctionRef<bool()> ready) {
  while (!ready() && !changed.wait_for(lock, kInterruptInterval, ready)) {
    lock.unlock();
    const absl::Status status = interrupt();
    lock.lock();
    RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

absl::Status Sleep(std::chrono::milliseconds time, Interrupt interrupt) {
  const auto end = Clock::now() + time;
  for (auto now = end - time; now < end; now = Clock::now()) {
    RETURN_IF_ERROR(interrupt());
    std::this_thread::sleep_until(std::min(end, now + kInterruptInterval));
  }
  return interrupt();
}

absl::Status PollUntil(Interrupt interrupt, absl::FunctionRef<bool()> ready) {
  const auto start = Clock::now();
  auto last_asked = start;
  while (!ready()) {
    const auto now = Clock::now();
    if (now - last_asked > kInterruptInterval) {
      RETURN_IF_ERROR(interrupt());
      last_asked = now;
    }
    if (now - start < kBusyTime) continue;
    if (now - start < kSpinTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min((now - start) / 16, kLongestPause));
    }
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::server
