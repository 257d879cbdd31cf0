#include "server/catalogue/bundle_table.h"

#include <algorithm>

#include "common/status.h"
#include "server/leases/id.h"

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

// Adds a bundle to the totals if `sign` is 1, or takes it out if it is -1.
void Count(BundleTable::Totals& totals, const Bundle& bundle, std::int64_t sign) {
  totals.bundles += sign;
  for (const auto& [device, bytes] : bundle.info.resident_bytes) totals.bytes += sign * bytes;
  if (bundle.host) totals.host_bytes += sign * bundle.host->size();
  if (*bundle.kept) return;
  totals.unkept += sign;
  if (!bundle.disk && bundle.tier() != Tier::kSource) totals.at_risk += sign;
}

bool HasPassed(BundleTable::Deadline deadline) {
  return std::chrono::steady_clock::now() >= deadline;
}

}  // namespace

absl::StatusOr<BundleInfo> BundleTable::Put(const Key& key, Bundle bundle,
                                            std::optional<std::uint64_t> expected) {
  Entry old;
  const std::lock_guard commit(commit_mutex_);
  RETURN_IF_ERROR(Expect(key, expected));
  BundleInfo& info = bundle.info;
  info.name = key.name;
  info.tensor_count = bundle.manifest->CountTensors();
  info.published = std::chrono::system_clock::now();
  info.version = NextVersion(info.published);
  if (const auto current = Get(key); current.ok()) {
    info.locked = (*current)->info.locked;
    bundle.lock_is_declared = (*current)->lock_is_declared;
  }
  bundle.activity->Touch(Activity::Clock::now());

  const auto entry = std::make_shared<const Bundle>(std::move(bundle));
  RETURN_IF_ERROR(Commit(key, entry, old, store_));
  return entry->CurrentInfo();
}

std::uint64_t BundleTable::NextVersion(std::chrono::system_clock::time_point now) {
  // Counting from the clock keeps versions from repeating after a restart.
  const std::uint64_t microseconds =
      std::chrono::floor<std::chrono::microseconds>(now).time_since_epoch().count();
  if (std::exchange(last_version_adopted_, false) && microseconds <= last_version_) {
    // The clock was set back, and an earlier daemon may have counted on from the same number.
    last_version_ += SecretSource().Next64() >> 32;
  }
  return last_version_ = std::max(last_version_ + 1, microseconds);
}

Charge& BundleTable::ChargeOf(const std::string& tenant) {
  const auto [entry, is_new] = charges_.try_emplace(tenant);
  if (is_new) entry->second = Charge(Budget::ShareOf(budgets_.Of(tenant), "the tenant's bundles"));
  return entry->second;
}

absl::Status BundleTable::Expect(const Key& key, std::optional<std::uint64_t> expected) const {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckVersion(key, expected));
  const auto totals = totals_.find(key.tenant);
  const std::uint64_t most = limit();
  if (totals == totals_.end() || totals->second.bundles < most || Find(key))
    return absl::OkStatus();
  return LimitReached(
      "tenant", most,
      most < limit_ ? "bundles in a keeper that may open no more files (ulimit -n)" : "bundles");
}

absl::StatusOr<BundleTable::Entry> BundleTable::Update(
    const Key& key, std::uint64_t version, absl::FunctionRef<absl::Status(Bundle&)> change) {
  Entry old;
  const std::lock_guard commit(commit_mutex_);
  ASSIGN_OR_RETURN(old, Get(key, version));
  auto entry = std::make_shared<Bundle>(*old);
  RETURN_IF_ERROR(change(*entry));
  // So a bundle can change tiers while the disk is full, and without waiting for it.
  const auto stored = [](const Bundle& bundle) {
    return std::tie(bundle.disk, bundle.fingerprint, bundle.info.locked, bundle.lock_is_declared,
                    bundle.info.device_bytes, bundle.info.source_path, bundle.info.follows,
                    bundle.added_keys);
  };
  RETURN_IF_ERROR(Commit(key, entry, old, stored(*entry) == stored(*old) ? nullptr : store_));
  return entry;
}

absl::StatusOr<bool> BundleTable::Remove(const Key& key, std::optional<std::uint64_t> expected) {
  Entry old;
  const std::lock_guard commit(commit_mutex_);
  const absl::Status found = Get(key, expected).status();
  const auto has_it = [&key](const Journal* journal) { return journal && journal->Has(key); };
  const bool stranded =
      ReasonOf(found) == Reason::kUnknownBundle && (has_it(keeper_) || has_it(store_));
  if (!stranded) RETURN_IF_ERROR(found);
  return Commit(key, nullptr, old, store_);
}

absl::Status BundleTable::Forget(const Key& key, std::uint64_t version) {
  Entry old;
  const std::lock_guard commit(commit_mutex_);
  RETURN_IF_ERROR(Get(key, version));
  return Commit(key, nullptr, old, /*store=*/nullptr).status();
}

void BundleTable::SetKeeper(Journal* keeper) {
  const std::lock_guard commit(commit_mutex_);
  keeper_ = keeper;
}

void BundleTable::SetStore(Journal* store) {
  const std::lock_guard commit(commit_mutex_);
  store_ = store;
}

void BundleTable::NoteAdopted(const Bundle& bundle) {
  last_version_adopted_ |= bundle.info.version > last_version_;
  last_version_ = std::max(last_version_, bundle.info.version);
  // The best guess, which also orders them as they were published.
  const auto age = std::chrono::system_clock::now() - bundle.info.published;
  bundle.activity->Touch(Activity::Clock::now() - std::max(age, decltype(age)::zero()));
}

void BundleTable::Adopt(const Key& key, Bundle bundle) {
  const std::scoped_lock locks(commit_mutex_, mutex_);
  NoteAdopted(bundle);
  if (Find(key)) return;
  ChargeOf(key.tenant).Force(bundle.BookkeepingBytes());
  Exchange(key, std::make_shared<const Bundle>(std::move(bundle)), /*kept=*/false);
}

void BundleTable::AdoptStored(const Key& key, Bundle bundle) {
  Entry old;
  const std::scoped_lock locks(commit_mutex_, mutex_);
  NoteAdopted(bundle);
  old = Find(key);
  if (VersionOf(old) > bundle.info.version) return;
  // The keeper needs no record of one that is only on disk, but must lose that of an older version.
  bool kept = !old;
  if (VersionOf(old) == bundle.info.version) {
    bundle.disk = std::exchange(bundle, *old).disk;
    kept = *old->kept;
  }
  Charge& charge = ChargeOf(key.tenant);
  charge.Force(bundle.BookkeepingBytes());
  if (old) charge.Refund(old->BookkeepingBytes());
  Exchange(key, std::make_shared<const Bundle>(std::move(bundle)), kept);
}

absl::Status BundleTable::Rewrite(const Key& key) {
  Entry old;
  const std::lock_guard commit(commit_mutex_);
  return Commit(key, Get(key).value_or(nullptr), old, /*store=*/nullptr).status();
}

std::vector<BundleTable::Key> BundleTable::MarkAllUnkept() {
  const std::scoped_lock locks(commit_mutex_, mutex_);
  std::vector<Key> keys;
  keys.reserve(bundles_.size());
  for (const auto& [key, entry] : bundles_) {
    Count(totals_[key.tenant], *entry, -1);
    *entry->kept = false;
    Count(totals_[key.tenant], *entry, 1);
    keys.push_back(key);
  }
  return keys;
}

absl::StatusOr<bool> BundleTable::WriteJournals(const Key& key, const Bundle* bundle,
                                                const Bundle* before, Journal* store) {
  ASSIGN_OR_RETURN(const bool kept,
                   keeper_ != nullptr ? keeper_->Write(key, bundle) : absl::StatusOr<bool>(false));
  absl::Status stored = store != nullptr ? store->Write(key, bundle).status() : absl::OkStatus();
  if (stored.ok()) return kept;
  // If these fail too, a later daemon may find the change made, as after any call without a reply.
  store->Write(key, before).IgnoreError();
  if (keeper_ != nullptr) keeper_->Write(key, before).IgnoreError();
  return stored;
}

absl::StatusOr<bool> BundleTable::Commit(const Key& key, const Entry& entry, Entry& old,
                                         Journal* store) {
  const auto cost = [](const Entry& bundle) { return bundle ? bundle->BookkeepingBytes() : 0; };
  old = Get(key).value_or(nullptr);
  const std::uint64_t before = cost(old);
  const std::uint64_t after = cost(entry);
  const std::uint64_t higher = std::max(before, after);
  Charge& charge = ChargeOf(key.tenant);
  if (after > before) RETURN_IF_ERROR(charge.Add(after - before));

  absl::StatusOr<bool> kept = WriteJournals(key, entry.get(), old.get(), store);
  charge.Refund(higher - (kept.ok() ? after : before));
  RETURN_IF_ERROR(kept);
  if (entry) {
    for (const View& buffer : entry->buffers) buffer.storage()->ChargeTo(charge);
  }
  const std::lock_guard lock(mutex_);
  Exchange(key, entry, *kept);
  if (old && (!entry || entry->manifest != old->manifest)) {
    old->manifest->outdated = Charge(budgets_.Of(key.tenant));
    old->manifest->outdated.Force(before);
  }
  return kept;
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

std::vector<BundleTable::Key> BundleTable::KeysWhere(
    absl::FunctionRef<bool(const Bundle&)> matches) const {
  std::vector<Key> keys;
  const std::lock_guard lock(mutex_);
  for (const auto& [key, bundle] : bundles_) {
    if (matches(*bundle)) keys.push_back(key);
  }
  return keys;
}

std::set<std::string> BundleTable::Tenants() const {
  std::set<std::string> names;
  const std::lock_guard lock(mutex_);
  for (const auto& [name, totals] : totals_) names.insert(name);
  return names;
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
  // A lower one is news too: a restart has lost `after`, or the clock was set back.
  const auto is_other = [&] { return Find(key) && VersionOf(Find(key)) != after; };
  RETURN_IF_ERROR(
      WaitUntil(changed_, lock, interrupt, [&] { return is_other() || HasPassed(deadline); }));
  return is_other() ? Find(key) : nullptr;
}

absl::StatusOr<BundleTable::ClaimOutcome> BundleTable::TakeClaim(const Key& key, Deadline deadline,
                                                                 Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(changed_, lock, interrupt,
                            [&] { return !claims_.contains(key) || HasPassed(deadline); }));
  if (Entry entry = Find(key)) return entry;
  return claims_.contains(key) ? ClaimOutcome() : Claim{Grant(claims_, key)};
}

absl::StatusOr<std::shared_ptr<void>> BundleTable::LockName(const Key& key, Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(changed_, lock, interrupt, [&] { return !name_locks_.contains(key); }));
  return Grant(name_locks_, key);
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

void BundleTable::Exchange(const Key& key, const Entry& entry, bool kept) {
  Totals& totals = totals_[key.tenant];
  if (const Entry old = Find(key)) {
    Count(totals, *old, -1);
    bundles_.erase(key);
  }
  if (entry) {
    *entry->kept = kept;
    Count(totals, *entry, 1);
    bundles_.emplace(key, entry);
    claims_.erase(key);
  }
  changed_.notify_all();
}

std::shared_ptr<void> BundleTable::Grant(Grants& grants, const Key& key) {
  const std::uint64_t grant = grants[key] = ++last_grant_;
  return {this, [this, &grants, key, grant](void*) {
            const std::lock_guard lock(mutex_);
            const auto found = grants.find(key);
            if (found != grants.end() && found->second == grant) grants.erase(found);
            changed_.notify_all();
          }};
}

}  // namespace gpumemd::server
