#include "server/store/custody.h"

#include <algorithm>
#include <charconv>

#include "common/sleep.h"
#include "common/status.h"
#include "server/device/log.h"
#include "server/store/parcel.h"

namespace gpumemd::server {
namespace {

using namespace std::chrono_literals;

// A daemon that was killed stays attached until the kernel has torn it down.
constexpr auto kPatience = 10s;
constexpr auto kWatchInterval = 50ms;
constexpr auto kRetryInterval = 1s;

// "LENGTH TENANTNAME", where LENGTH is the tenant's. The same for all formats of record.
std::string Encode(const BundleTable::Key& key) {
  return fmt::format("{} {}{}", key.tenant.size(), key.tenant, key.name);
}

std::optional<BundleTable::Key> Decode(std::string_view text) {
  const auto [number, rest] = SplitWord(text);
  std::size_t length = SIZE_MAX;
  std::from_chars(number.data(), number.data() + number.size(), length);
  if (length >= rest.size()) return std::nullopt;
  return BundleTable::Key{std::string(rest.substr(0, length)), std::string(rest.substr(length))};
}

// Offers the keeper again what it has refused.
void RetryUnkept(BundleTable& table) {
  for (const std::string& tenant : table.Tenants()) {
    if (table.TotalsOf(tenant).unkept == 0) continue;
    for (const BundleTable::Entry& bundle : table.List(tenant)) {
      if (!*bundle->kept) table.Rewrite({tenant, bundle->info.name}).IgnoreError();
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Custody>> Custody::Start(const std::string& path, BundleTable& table,
                                                        const Pools& pools) {
  std::unique_ptr<Custody> custody(new Custody(path, table, pools));
  table.SetJournal(custody.get());
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  absl::Status status = custody->Attach();
  while ((ReasonOf(status) == Reason::kBusy || ReasonOf(status) == Reason::kTimeout) &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(5ms);
    status = custody->Attach();
  }
  if (ReasonOf(status) == Reason::kUnreachable) {
    Log(Level::kWarning, "the keeper at {} is away ({}); until it comes, bundles are unkept", path,
        MessageOf(status));
  } else if (!status.ok()) {
    return Annotate(status, "cannot attach to the keeper at " + path);
  }
  custody->watcher_ = std::jthread(std::bind_front(&Custody::Watch, custody.get()));
  return custody;
}

Custody::~Custody() {
  watcher_ = {};
  table_.SetJournal(nullptr);
}

std::vector<StrandedBundle> Custody::Stranded(const std::optional<std::string>& tenant,
                                              std::size_t limit) const {
  std::vector<StrandedBundle> found;
  const std::lock_guard lock(mutex_);
  for (const auto& [key, cause] : stranded_) {
    if (found.size() < limit && (!tenant || key.tenant == *tenant)) {
      found.push_back({key.tenant, key.name, cause});
    }
  }
  return found;
}

absl::StatusOr<bool> Custody::Write(const Key& key, const Bundle* bundle) {
  const std::lock_guard link_lock(link_mutex_);
  const bool asked = link_ && link_->Alive();
  bool kept = false;
  if (asked) {
    ASSIGN_OR_RETURN(const Parcel parcel, bundle != nullptr ? Pack(*bundle) : Parcel());
    const absl::Status status =
        bundle != nullptr ? link_->Put(Encode(key), parcel) : link_->Remove(Encode(key));
    kept = status.ok();
    if (!kept && link_->Alive()) return Annotate(status, "the keeper refused");
  }
  const std::lock_guard lock(mutex_);
  const bool was_stranded = stranded_.erase(key) > 0;
  if (kept && bundle == nullptr) {
    superseded_.erase(key);
  } else if (asked || was_stranded) {
    superseded_.insert(key);
  }
  return kept;
}

bool Custody::Has(const Key& key) const {
  const std::lock_guard lock(mutex_);
  return stranded_.contains(key);
}

absl::Status Custody::Attach() {
  ASSIGN_OR_RETURN(KeeperLink link, KeeperLink::Connect(path_));
  RETURN_IF_ERROR(AdoptAll(link));
  {
    const std::lock_guard lock(link_mutex_);
    link_ = std::move(link);
  }
  // From here on changes reach the keeper by themselves, so these are all that it can have missed.
  const std::vector<Key> names = table_.MarkAllUnkept();
  std::unique_lock lock(mutex_);
  std::vector<Key> keys;  // Removals first, as they make room.
  std::ranges::set_difference(superseded_, names, std::back_inserter(keys));
  lock.unlock();
  keys.insert(keys.end(), names.begin(), names.end());
  for (const Key& key : keys) {
    if (const absl::Status status = table_.Rewrite(key); !status.ok()) {
      Log(Level::kError, "{} of tenant {} is unkept: {}", Quote(key.name), Quote(key.tenant),
          MessageOf(status));
    }
  }
  attached_ = true;
  Log(Level::kInfo, "attached to the keeper at {}, with {} bundle(s)", path_, names.size());
  return absl::OkStatus();
}

absl::Status Custody::AdoptAll(KeeperLink& link) {
  ASSIGN_OR_RETURN(const auto records, link.List());
  Unpacker unpacker(pools_);
  std::map<Key, std::string> stranded;
  const auto is_settled = [this](const Key& key) {
    const bool exists = table_.Get(key).ok();
    const std::lock_guard lock(mutex_);
    if (exists) superseded_.insert(key);
    return superseded_.contains(key);
  };
  for (const KeeperLink::Listed& record : records) {
    const std::optional<Key> key = Decode(record.key);
    if (!key) Log(Level::kError, "leaving the keeper's record {} alone", Quote(record.key));
    if (!key || is_settled(*key)) continue;
    ASSIGN_OR_RETURN(Parcel parcel, link.Get(record));
    absl::StatusOr<Bundle> bundle = unpacker.Unpack(key->tenant, key->name, std::move(parcel));
    if (bundle.ok()) {
      table_.Adopt(*key, *std::move(bundle));
      const std::lock_guard lock(mutex_);
      superseded_.insert(*key);
    } else {
      stranded[*key] = MessageOf(bundle.status());
      Log(Level::kError, "leaving {} of tenant {} in the keeper: {}", Quote(key->name),
          Quote(key->tenant), stranded[*key]);
    }
  }
  const std::lock_guard lock(mutex_);
  stranded_ = std::move(stranded);
  return absl::OkStatus();
}

void Custody::Watch(const std::stop_token& stop) {
  const auto is_alive = [this] {
    const std::lock_guard lock(link_mutex_);
    return link_ && link_->Alive();
  };
  std::string last_failure;
  for (std::int64_t round = 1; SleepUnlessStopped(kWatchInterval, stop); ++round) {
    if (is_alive()) {
      if (round % (kRetryInterval / kWatchInterval) == 0) RetryUnkept(table_);
      continue;
    }
    if (attached_) {
      table_.MarkAllUnkept();
      attached_ = false;
      Log(Level::kWarning, "lost the keeper at {}; until it is back, bundles are unkept", path_);
    }
    const absl::Status status = Attach();
    const std::string failure = MessageOf(status);
    if (std::exchange(last_failure, failure) != failure && !status.ok()) {
      Log(Level::kWarning, "cannot attach to the keeper at {}: {}", path_, failure);
    }
  }
}

}  // namespace gpumemd::server
