#include "server/sources/backoff.h"

#include <algorithm>
#include <random>

#include "common/status.h"
#include "server/log/log.h"

namespace gpumemd::server {
namespace {

constexpr int kAttempts = 6;
// By default this outlasts the hub's window of five minutes.
constexpr int kThrottledTimeouts = 12;

}  // namespace

absl::Status Backoff::Pause(const absl::Status& failure, Interrupt interrupt) {
  if (ReasonOf(failure) != Reason::kUnreachable) return failure;
  RETURN_IF_ERROR(interrupt());
  const std::chrono::milliseconds first =
      std::max(policy_.timeout / 100, std::chrono::milliseconds(1));
  std::chrono::milliseconds pause{};
  if (const auto asked = std::exchange(throttled_for_, std::nullopt)) {
    pause = std::max(*asked, std::clamp(throttled_, first, 100 * first));
    if (throttled_ += pause; throttled_ > kThrottledTimeouts * policy_.timeout) {
      return Error(Reason::kSourceFailed, "{}, and that is more than {} s of throttling",
                   MessageOf(failure), kThrottledTimeouts * policy_.timeout.count() / 1000);
    }
  } else if (++failures_ >= kAttempts) {
    return Error(Reason::kSourceFailed, "{}, in the last of {} attempts", MessageOf(failure),
                 kAttempts);
  } else if (failures_ > 0) {
    pause = first * (1 << (failures_ - 1));
  }
  // Those who failed together should not come back together.
  std::random_device random;
  pause += std::chrono::milliseconds(
      std::uniform_int_distribution<std::int64_t>(0, pause.count() / 4)(random));
  ++policy_.retries;
  Log(Level::kInfo, "{}; trying again in {} ms", MessageOf(failure), pause.count());
  return Sleep(pause, interrupt);
}

}  // namespace gpumemd::server
