#include "server/store/bundle_table.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {
namespace {

absl::Status UnknownBundle(const std::string& name) {
  return Error(Reason::kUnknownBundle, "nothing is published as {}", Quote(name));
}

std::string DescribeVersion(std::uint64_t version) {
  return version == kAbsent ? "no version" : fmt::format("version {}", version);
}

std::uint64_t VersionOf(const BundleTable::Entry& entry) {
  return entry ? entry->info.version : kAbsent;
}

std::uint64_t BytesOf(const BundleTable::Entry& entry) {
  std::uint64_t sum = 0;
  if (entry) {
    for (const auto& [device, bytes] : entry->info.resident_bytes) sum += bytes;
  }
  return sum;
}

bool HasPassed(BundleTable::Deadline deadline) {
  return std::chrono::steady_clock::now() >= deadline;
}

}  // namespace

absl::StatusOr<BundleInfo> BundleTable::Put(const Key& key, Bundle bundle,
                                            std::optional<std::uint64_t> expected) {
  Entry old;
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckPut(key, expected));
  BundleInfo& info = bundle.info;
  info.name = key.name;
  info.tensor_count = bundle.manifest->tensors.size();
  // Counting from the clock keeps versions from repeating after a restart.
  info.published = std::chrono::system_clock::now();
  const std::uint64_t microseconds =
      std::chrono::floor<std::chrono::microseconds>(info.published).time_since_epoch().count();
  info.version = last_version_ = std::max(last_version_ + 1, microseconds);
  const auto entry = std::make_shared<const Bundle>(std::move(bundle));
  old = Exchange(key, entry);
  claims_.erase(key);
  return entry->info;
}

absl::Status BundleTable::Expect(const Key& key, std::optional<std::uint64_t> expected) const {
  const std::lock_guard lock(mutex_);
  return CheckPut(key, expected);
}

absl::Status BundleTable::Replace(const Key& key, Bundle bundle) {
  Entry old;
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckVersion(key, bundle.info.version));
  old = Exchange(key, std::make_shared<const Bundle>(std::move(bundle)));
  return absl::OkStatus();
}

absl::Status BundleTable::Remove(const Key& key, std::optional<std::uint64_t> expected) {
  Entry old;
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckVersion(key, expected));
  if (!Find(key)) return UnknownBundle(key.name);
  old = Exchange(key, nullptr);
  return absl::OkStatus();
}

absl::StatusOr<BundleTable::Entry> BundleTable::Get(const Key& key,
                                                    std::optional<std::uint64_t> expected) const {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckVersion(key, expected));
  if (Entry entry = Find(key)) return entry;
  return UnknownBundle(key.name);
}

std::vector<BundleTable::Entry> BundleTable::List(const std::string& tenant,
                                                  const std::string& prefix,
                                                  const std::string& after,
                                                  std::size_t limit) const {
  std::vector<Entry> entries;
  const std::lock_guard lock(mutex_);
  for (auto it = after < prefix ? bundles_.lower_bound({tenant, prefix})
                                : bundles_.upper_bound({tenant, after});
       it != bundles_.end() && it->first.tenant == tenant && it->first.name.starts_with(prefix) &&
       entries.size() < limit;
       ++it) {
    entries.push_back(it->second);
  }
  return entries;
}

BundleTable::Totals BundleTable::TotalsOf(const std::string& tenant) const {
  const std::lock_guard lock(mutex_);
  const auto found = totals_.find(tenant);
  return found == totals_.end() ? Totals() : found->second;
}

absl::StatusOr<BundleTable::Entry> BundleTable::WaitForVersion(const Key& key, std::uint64_t after,
                                                               Deadline deadline,
                                                               Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  const auto is_later = [&] { return VersionOf(Find(key)) > after; };
  RETURN_IF_ERROR(
      WaitUntil(changed_, lock, interrupt, [&] { return is_later() || HasPassed(deadline); }));
  return is_later() ? Find(key) : nullptr;
}

absl::StatusOr<BundleTable::ClaimOutcome> BundleTable::TakeClaim(const Key& key, Deadline deadline,
                                                                 Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(changed_, lock, interrupt,
                            [&] { return !claims_.contains(key) || HasPassed(deadline); }));
  if (Entry entry = Find(key)) return entry;
  return claims_.contains(key) ? ClaimOutcome() : Claim{Grant(claims_, key)};
}

absl::StatusOr<std::shared_ptr<void>> BundleTable::TakeTurn(const Key& key, Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(changed_, lock, interrupt, [&] { return !workers_.contains(key); }));
  return Grant(workers_, key);
}

BundleTable::Entry BundleTable::Find(const Key& key) const {
  const auto found = bundles_.find(key);
  return found == bundles_.end() ? nullptr : found->second;
}

absl::Status BundleTable::CheckVersion(const Key& key,
                                       std::optional<std::uint64_t> expected) const {
  const std::uint64_t version = VersionOf(Find(key));
  if (!expected || version == *expected) return absl::OkStatus();
  return Error(Reason::kVersionMismatch, "expected {} of {}, found {}", DescribeVersion(*expected),
               Quote(key.name), DescribeVersion(version));
}

absl::Status BundleTable::CheckPut(const Key& key, std::optional<std::uint64_t> expected) const {
  RETURN_IF_ERROR(CheckVersion(key, expected));
  const auto totals = totals_.find(key.tenant);
  const bool full = totals != totals_.end() && totals->second.bundles >= limit_;
  return full && !Find(key) ? LimitReached("tenant", limit_, "bundles") : absl::OkStatus();
}

BundleTable::Entry BundleTable::Exchange(const Key& key, Entry entry) {
  Entry old = Find(key);
  Totals& totals = totals_[key.tenant];
  totals.bundles += (entry ? 1 : 0) - (old ? 1 : 0);
  totals.bytes += BytesOf(entry) - BytesOf(old);
  if (entry) {
    bundles_[key] = std::move(entry);
  } else {
    bundles_.erase(key);
  }
  changed_.notify_all();
  return old;
}

std::shared_ptr<void> BundleTable::Grant(Turns& turns, const Key& key) {
  const std::uint64_t turn = turns[key] = ++last_turn_;
  return {this, [this, &turns, key, turn](void*) {
            const std::lock_guard lock(mutex_);
            const auto found = turns.find(key);
            if (found != turns.end() && found->second == turn) turns.erase(found);
            changed_.notify_all();
          }};
}

}  // namespace gpumemd::server
