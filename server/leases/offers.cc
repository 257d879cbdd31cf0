#include "server/leases/offers.h"

#include <algorithm>

#include "common/status.h"
#include "server/tenancy/limits.h"

namespace gpumemd::server {
namespace {

std::uint64_t HeapBytes(const std::vector<std::string>& names) {
  constexpr std::uint64_t kEntryBytes = 128;
  std::uint64_t bytes = kEntryBytes;
  for (const std::string& name : names) bytes += kEntryBytes + name.size();
  return bytes;
}

}  // namespace

absl::Status Offers::Set(std::uint64_t id, std::vector<std::string> names, bool in_use) {
  const std::lock_guard lock(mutex_);
  const bool is_new = !offers_.contains(id);
  if (is_new && offers_.size() >= limit_) return LimitReached("lease", limit_, "offers");
  RETURN_IF_ERROR(charge_.Add(HeapBytes(names)));
  Offer& offer = offers_[id];
  if (!is_new) charge_.Refund(HeapBytes(offer.names));
  offer = {std::move(names), in_use, Offer::Clock::now(), offer.recall};
  return absl::OkStatus();
}

void Offers::Withdraw(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  if (const auto offer = offers_.extract(id)) charge_.Refund(HeapBytes(offer.mapped().names));
}

std::vector<Offer> Offers::List() const {
  std::vector<Offer> all;
  const std::lock_guard lock(mutex_);
  all.reserve(offers_.size());
  for (const auto& [id, offer] : offers_) all.push_back(offer);
  return all;
}

void Offers::Recall(const std::string& name, const std::shared_ptr<void>& recall) {
  const std::lock_guard lock(mutex_);
  for (auto& [id, offer] : offers_) {
    if (!offer.recall.expired() || std::ranges::find(offer.names, name) == offer.names.end())
      continue;
    offer.recall = recall;
    offer.changed = Offer::Clock::now();
    recalled_.notify_all();
  }
}

absl::StatusOr<std::vector<std::uint64_t>> Offers::AwaitRecall(
    const absl::flat_hash_set<std::uint64_t>& known, Offer::Clock::time_point deadline,
    Interrupt interrupt) {
  std::vector<std::uint64_t> ids;
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(recalled_, lock, interrupt, [&] {
    ids.clear();
    for (const auto& [id, offer] : offers_) {
      if (!offer.recall.expired()) ids.push_back(id);
    }
    const auto is_known = [&known](std::uint64_t id) { return known.contains(id); };
    return ids.size() != known.size() || !std::ranges::all_of(ids, is_known) ||
           Offer::Clock::now() >= deadline;
  }));
  return ids;
}

}  // namespace gpumemd::server
