#include "client/cpp/sequence_numbers.h"

#include "absl/strings/str_cat.h"

namespace gpumemd::internal {

SequenceNumbers::Ticket::Ticket(SequenceNumbers& numbers, bool urgent) : numbers_(numbers) {
  constexpr std::size_t kMaxInFlight = 256;
  std::unique_lock lock(numbers.mutex_);
  numbers.returned_.wait(lock, [&] { return urgent || numbers.awaited_.size() < kMaxInFlight; });
  number_ = ++numbers.last_;
  text_ = absl::StrCat(number_);
  for (const std::uint64_t earlier : numbers.awaited_) absl::StrAppend(&text_, " ", earlier);
  numbers.awaited_.insert(number_);
}

SequenceNumbers::Ticket::~Ticket() {
  const std::lock_guard lock(numbers_.mutex_);
  numbers_.awaited_.erase(number_);
  numbers_.returned_.notify_one();
}

}  // namespace gpumemd::internal
