#include "client/core/sequence_numbers.h"

#include <utility>

namespace gpumemd::core {

std::optional<SequenceNumbers::Call> SequenceNumbers::Begin(std::chrono::milliseconds wait,
                                                            bool urgent) {
  std::unique_lock lock(mutex_);
  const auto has_room = [this] { return awaited_.size() < kMaxInFlight; };
  if (!urgent && !has_room() && !ended_.wait_for(lock, wait, has_room)) return std::nullopt;
  Call call{++last_, std::to_string(last_)};
  for (const std::uint64_t earlier : awaited_) call.metadata.append(" ") += std::to_string(earlier);
  awaited_.push_back(call.number);
  return call;
}

void SequenceNumbers::End(std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  std::erase(awaited_, number);
  ended_.notify_one();
}

Status AwaitedCall::Begin(const WaitLimits& limits) {
  for (auto waited = kPollInterval;; waited += kPollInterval) {
    call_ = sequence_.Begin(kPollInterval);
    if (call_) return OkStatus();
    if (limits.check_stop) RETURN_IF_ERROR(limits.check_stop());
    if (waited >= limits.timeout) {
      return Error(Reason::kTimeout, "the client had {} calls in flight for all of its timeout",
                   SequenceNumbers::kMaxInFlight);
    }
  }
}

void AwaitedCall::BeginUrgent() {
  End();
  call_ = sequence_.Begin({}, /*urgent=*/true);
}

void AwaitedCall::End() {
  if (call_) sequence_.End(std::exchange(call_, std::nullopt)->number);
}

}  // namespace gpumemd::core
