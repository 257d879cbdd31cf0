#include "server/leases/open_writes.h"

#include "common/status.h"

namespace gpumemd::server {
namespace {

constexpr std::uint64_t kWriteBytes = 320;
// For the range that a part may split off.
constexpr std::uint64_t kPartBytes = 64;

}  // namespace

absl::Status OpenWrites::Begin(std::uint64_t id, const View& target) {
  const std::lock_guard lock(mutex_);
  if (closed_) return Error(Reason::kLeaseEnded, "the lease has ended");
  if (const auto open = writes_.find(id); open != writes_.end()) {
    return open->second.charge.Add(kPartBytes);
  }
  const ByteRange range = target.range();
  Write write{.unwritten = {{range.end, range.begin}}, .charge = Charge(budget_)};
  RETURN_IF_ERROR(write.charge.Add(kWriteBytes));
  ASSIGN_OR_RETURN(write.writer, target.storage()->OpenWriter(range));
  writes_.emplace(id, std::move(write));
  return absl::OkStatus();
}

void OpenWrites::Advance(std::uint64_t id, const View& part) {
  const auto [begin, end] = part.range();
  const std::lock_guard lock(mutex_);
  const auto open = writes_.find(id);
  if (open == writes_.end() || begin == end) return;

  auto& unwritten = open->second.unwritten;
  for (auto range = unwritten.upper_bound(begin);
       range != unwritten.end() && range->second < end;) {
    if (range->second < begin) unwritten.emplace(begin, range->second);
    range->second = end;
    range = range->first > end ? std::next(range) : unwritten.erase(range);
  }
  if (unwritten.empty()) writes_.erase(open);
}

void OpenWrites::End(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  writes_.erase(id);
}

void OpenWrites::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  writes_.clear();
}

}  // namespace gpumemd::server
