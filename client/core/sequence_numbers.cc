#include "client/core/sequence_numbers.h"

namespace gpumemd::core {

std::optional<SequenceNumbers::Call> SequenceNumbers::Begin(std::chrono::milliseconds wait,
                                                            bool urgent) {
  std::unique_lock lock(mutex_);
  if (!urgent && !ended_.wait_for(lock, wait, [this] { return awaited_.size() < kMaxInFlight; })) {
    return std::nullopt;
  }
  Call call{++last_, std::to_string(last_)};
  for (const std::uint64_t earlier : awaited_) call.metadata.append(" ") += std::to_string(earlier);
  awaited_.insert(call.number);
  return call;
}

void SequenceNumbers::End(std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  awaited_.erase(number);
  ended_.notify_one();
}

}  // namespace gpumemd::core
