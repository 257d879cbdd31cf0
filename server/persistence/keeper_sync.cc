#include "server/persistence/keeper_sync.h"

#include <algorithm>

#include "common/base/sleep.h"
#include "common/status.h"
#include "server/keeper/protocol.h"
#include "server/log/log.h"
#include "server/persistence/record_descriptors.h"

namespace gpumemd::server {
namespace {

using namespace std::chrono_literals;

// A daemon that was killed stays attached until the kernel has torn it down.
constexpr auto kAttachTimeout = 10s;
constexpr auto kWatchInterval = 50ms;
constexpr auto kRetryInterval = 1s;

// "LENGTH TENANTNAME", where LENGTH is the tenant's. The same for all formats of record.
std::string Encode(const BundleTable::Key& key) {
  return fmt::format("{} {}{}", key.tenant.size(), key.tenant, key.name);
}

std::optional<BundleTable::Key> Decode(std::string_view text) {
  const auto [number, rest] = SplitWord(text);
  const std::size_t length = ParseNumber(number).value_or(SIZE_MAX);
  if (length >= rest.size()) return std::nullopt;
  return BundleTable::Key{std::string(rest.substr(0, length)), std::string(rest.substr(length))};
}

// Begins "mappings-1 NUMBER TENANT", the key of a log of mappings in format 1.
constexpr std::string_view kLogKind = "mappings-1";
static_assert(kLogKind.starts_with(keeper::kMappingsPrefix));

std::optional<std::string> TenantOfBundle(const std::string& key) {
  const std::optional<BundleTable::Key> decoded = Decode(key);
  return decoded ? std::optional(decoded->tenant) : std::nullopt;
}

DescriptorQuota QuotaOf(KeeperLink& link, const std::vector<KeeperLink::Listed>& records) {
  // A keeper runs on through upgrades of the daemon, so it may not know this request.
  const absl::StatusOr<std::uint64_t> capacity = link.Capacity();
  DescriptorQuota quota(capacity.ok() ? std::optional(*capacity) : std::nullopt);
  for (const auto& [key, descriptors] : records) quota.Set(key, TenantOfBundle(key), descriptors);
  return quota;
}

}  // namespace

absl::StatusOr<std::unique_ptr<KeeperSync>> KeeperSync::Start(KeeperOptions keeper,
                                                              BundleTable& table,
                                                              const Pools& pools,
                                                              InheritedMappings& inherited) {
  std::unique_ptr<KeeperSync> keeper_sync(
      new KeeperSync(std::move(keeper), table, pools, inherited));
  table.SetKeeper(keeper_sync.get());

  const auto deadline = std::chrono::steady_clock::now() + kAttachTimeout;
  absl::Status status = keeper_sync->Attach();
  while ((ReasonOf(status) == Reason::kBusy || ReasonOf(status) == Reason::kTimeout) &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(5ms);
    status = keeper_sync->Attach();
  }
  const std::string& name = keeper_sync->keeper_.name;
  if (ReasonOf(status) == Reason::kUnreachable) {
    Log(Level::kWarning, "{} is away ({}); until it comes, bundles are unkept", name,
        MessageOf(status));
  } else if (!status.ok()) {
    return Annotate(status, "cannot attach to " + name);
  }
  keeper_sync->watcher_ = std::jthread(std::bind_front(&KeeperSync::Watch, keeper_sync.get()));
  return keeper_sync;
}

KeeperSync::KeeperSync(KeeperOptions keeper, BundleTable& table, const Pools& pools,
                       InheritedMappings& inherited)
    : keeper_(std::move(keeper)), table_(table), pools_(pools), inherited_(inherited) {}

KeeperSync::~KeeperSync() {
  watcher_ = {};
  table_.SetKeeper(nullptr);
}

void KeeperSync::StopWatching() { watcher_ = {}; }

void KeeperSync::Stop() {
  if (!watcher_.joinable()) return;
  StopWatching();
  if (!IsAlive()) {
    Attach().IgnoreError();
  } else if (!silent_) {
    Refill();
  }
}

absl::StatusOr<std::shared_ptr<MappingLog>> KeeperSync::LogOf(const std::string& tenant) {
  const std::string key = fmt::format("{} {:016x} {}", kLogKind, log_number_, tenant);
  std::unique_lock lock(mutex_);
  if (!logs_.contains(key)) {
    ASSIGN_OR_RETURN(auto created, MappingLog::Create());
    logs_.emplace(key, std::move(created));
  }
  std::shared_ptr<MappingLog> log = logs_.at(key);
  lock.unlock();
  SendLog(key, log);
  return log;
}

std::vector<StrandedBundle> KeeperSync::Stranded(const std::optional<std::string>& tenant,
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

absl::StatusOr<bool> KeeperSync::Write(const Key& key, const Bundle* bundle) {
  bool sent = false;
  bool exportable = true;
  const auto pack = [&]() -> absl::StatusOr<RecordDescriptors> {
    sent = true;
    auto packed = bundle != nullptr ? Pack(*bundle) : RecordDescriptors();
    exportable = ReasonOf(packed.status()) != Reason::kUnsupported;
    // The keeper must then at least forget the version before.
    if (!exportable) return RecordDescriptors();
    return packed;
  };
  ASSIGN_OR_RETURN(const bool kept, Send(Encode(key), pack));
  const std::lock_guard lock(mutex_);
  const bool was_stranded = stranded_.erase(key) > 0;
  if (kept && bundle == nullptr) {
    superseded_.erase(key);
  } else if (sent || was_stranded) {
    superseded_.insert(key);
  }
  if (kept && !exportable) {
    unexportable_.insert(key);
  } else {
    unexportable_.erase(key);
  }
  return kept && exportable;
}

absl::StatusOr<bool> KeeperSync::Send(const std::string& key,
                                      absl::FunctionRef<absl::StatusOr<RecordDescriptors>()> pack) {
  const std::lock_guard lock(link_mutex_);
  RETURN_IF_ERROR(cut_off_);
  if (!link_ || !link_->Alive()) return false;
  ASSIGN_OR_RETURN(const RecordDescriptors descriptors, pack());
  const std::optional<std::string> tenant = TenantOfBundle(key);
  RETURN_IF_ERROR(quota_.Admit(key, tenant, descriptors.size()));
  absl::StatusOr<bool> kept =
      descriptors.empty() ? link_->Remove(key) : link_->Put(key, descriptors);
  silent_ = link_->silent();
  if (kept.ok()) {
    quota_.Set(key, tenant, descriptors.size());
    full_ = false;
    return kept;
  }
  if (link_->Alive()) return Annotate(kept.status(), "the keeper refused");
  if (ReasonOf(kept.status()) == Reason::kUnreachable) return false;
  return cut_off_ = Annotate(kept.status(), keeper_.name);
}

void KeeperSync::SendLog(const std::string& key, const std::shared_ptr<MappingLog>& log) {
  std::unique_lock lock(mutex_);
  if (log && kept_logs_.contains(key)) return;
  lock.unlock();
  bool sent = false;
  const auto pack = [&] {
    sent = true;
    return log ? log->Pack() : RecordDescriptors();
  };
  // A failure refuses no mapping; Refill tries again.
  if (!Send(key, pack).ok() || !sent) return;
  lock.lock();
  kept_logs_.insert(key);
}

bool KeeperSync::Has(const Key& key) const {
  const std::lock_guard lock(mutex_);
  return stranded_.contains(key);
}

absl::Status KeeperSync::Attach() {
  absl::StatusOr<KeeperLink> link = keeper_.connect();
  if (ReasonOf(link.status()) == Reason::kUnreachable) {
    const std::lock_guard lock(link_mutex_);
    cut_off_ = absl::OkStatus();
  }
  RETURN_IF_ERROR(link);
  ASSIGN_OR_RETURN(const auto records, link->List());
  RETURN_IF_ERROR(AdoptAll(*link, records));
  DescriptorQuota quota = QuotaOf(*link, records);
  const std::uint64_t capacity = quota.BundleCapacity();
  {
    const std::scoped_lock locks(link_mutex_, mutex_);
    link_ = *std::move(link);
    quota_ = std::move(quota);
    cut_off_ = absl::OkStatus();
    kept_logs_.clear();
    unexportable_.clear();
    silent_ = full_ = false;
  }

  // From here on changes reach the keeper by themselves, so these are all that it can have missed.
  const std::vector<Key> names = table_.MarkAllUnkept();
  std::unique_lock lock(mutex_);
  std::vector<Key> removed;
  std::ranges::set_difference(superseded_, names, std::back_inserter(removed));
  lock.unlock();
  for (const Key& key : removed) table_.Rewrite(key).IgnoreError();  // First, as they make room.
  Refill();

  table_.SetCapacity(capacity);
  attached_ = true;
  Log(Level::kInfo, "attached to {}, with {} bundle(s)", keeper_.name, names.size());
  return absl::OkStatus();
}

absl::Status KeeperSync::AdoptAll(KeeperLink& link,
                                  const std::vector<KeeperLink::Listed>& records) {
  Unpacker unpacker(pools_);
  std::map<Key, Bundle> adopted;
  std::map<Key, std::string> stranded;
  std::vector<KeeperLink::Listed> logs;
  const auto is_settled = [this](const Key& key) {
    const bool exists = table_.Get(key).ok();
    const std::lock_guard lock(mutex_);
    if (exists) superseded_.insert(key);
    return superseded_.contains(key);
  };

  for (const KeeperLink::Listed& record : records) {
    if (SplitWord(record.key).first == kLogKind) {
      const std::lock_guard lock(mutex_);
      if (!logs_.contains(record.key)) logs.push_back(record);
      continue;
    }
    const std::optional<Key> key = Decode(record.key);
    if (!key) Log(Level::kError, "leaving the keeper's record {} alone", Quote(record.key));
    if (!key || is_settled(*key)) continue;

    ASSIGN_OR_RETURN(RecordDescriptors descriptors, link.Get(record));
    absl::StatusOr<Bundle> bundle = unpacker.Unpack(key->tenant, key->name, std::move(descriptors));
    if (bundle.ok()) {
      adopted.emplace(*key, *std::move(bundle));
    } else {
      stranded[*key] = MessageOf(bundle.status());
      Log(Level::kError, "leaving {} of tenant {} in the keeper: {}", Quote(key->name),
          Quote(key->tenant), stranded[*key]);
    }
  }

  // No call finds a bundle before it is known who has it mapped.
  for (const KeeperLink::Listed& record : logs) {
    ASSIGN_OR_RETURN(RecordDescriptors descriptors, link.Get(record));
    const std::string tenant(SplitWord(SplitWord(record.key).second).second);
    const absl::Status status =
        inherited_.Adopt(record.key, tenant, std::move(descriptors), unpacker);
    if (status.ok()) continue;
    Log(Level::kError, "leaving the keeper's record {} alone: {}", Quote(record.key),
        MessageOf(status));
  }
  for (auto& [key, bundle] : adopted) table_.Adopt(key, std::move(bundle));

  const std::lock_guard lock(mutex_);
  for (const auto& [key, bundle] : adopted) superseded_.insert(key);
  stranded_ = std::move(stranded);
  return absl::OkStatus();
}

void KeeperSync::Refill() {
  std::map<std::string, std::shared_ptr<MappingLog>> logs = inherited_.TakeLogs();
  {
    const std::lock_guard lock(mutex_);
    logs.insert(logs_.begin(), logs_.end());
  }
  for (const auto& [key, log] : logs) SendLog(key, log);

  if (full_) return;
  std::size_t refused = 0;
  absl::Status cause;
  for (const std::string& tenant : table_.Tenants()) {
    if (table_.TotalsOf(tenant).unkept == 0) continue;
    for (const BundleTable::Entry& bundle : table_.List(tenant)) {
      const Key key{tenant, bundle->info.name};
      if (*bundle->kept || IsUnexportable(key)) continue;
      const absl::Status status = table_.Rewrite(key);
      refused += status.ok() ? 0 : 1;
      cause.Update(status);
    }
  }
  full_ = ReasonOf(cause) == Reason::kLimitExceeded;
  if (refused > 0) Log(Level::kError, "{} bundle(s) are unkept: {}", refused, MessageOf(cause));
}

bool KeeperSync::IsUnexportable(const Key& key) const {
  const std::lock_guard lock(mutex_);
  return unexportable_.contains(key);
}

bool KeeperSync::IsAlive() {
  const std::lock_guard lock(link_mutex_);
  if (!link_ || !link_->Alive()) return false;
  silent_ = link_->silent();
  return true;
}

void KeeperSync::Watch(const std::stop_token& stop) {
  std::string last_failure;
  bool was_silent = false;
  for (std::int64_t round = 1; SleepUnlessStopped(kWatchInterval, stop); ++round) {
    if (IsAlive()) {
      const bool silent = silent_;
      if (silent && !was_silent) {
        Log(Level::kWarning, "{} does not answer; changes wait for it in its socket", keeper_.name);
      }
      if (!silent && (was_silent || round % (kRetryInterval / kWatchInterval) == 0)) Refill();
      was_silent = silent;
      continue;
    }
    if (attached_) {
      table_.MarkAllUnkept();
      table_.SetCapacity(UINT64_MAX);
      attached_ = false;
      Log(Level::kWarning, "lost {}; until it is back, bundles are unkept", keeper_.name);
    }
    const absl::Status status = Attach();
    const std::string failure = MessageOf(status);
    if (std::exchange(last_failure, failure) != failure && !status.ok()) {
      Log(Level::kWarning, "cannot attach to {}: {}", keeper_.name, failure);
    }
  }
}

}  // namespace gpumemd::server
