#include "server/engine/engine.h"

#include "common/status.h"
#include "server/device/cpu/private_block.h"

namespace gpumemd::server {
namespace {

void AddActivity(const Tenant& tenant, TenantUsage& usage) {
  usage.leases = tenant.leases.count();
  for (std::size_t kind = 0; kind < kTransferNames.size(); ++kind) {
    usage.transferred_bytes.emplace(kTransferNames.at(kind), tenant.transferred_bytes.at(kind));
  }
  usage.hits = tenant.tiers.hits;
  usage.evictions = tenant.tiers.evictions;
  usage.wakes = tenant.tiers.wakes;
  usage.wake_us = tenant.tiers.wake_us;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(Backend backend,
                                                       const EngineOptions& options) {
  std::unique_ptr<BundleStore> store;
  if (!options.store.state_dir.empty()) {
    ASSIGN_OR_RETURN(store, BundleStore::Open(options.store));
  }
  std::shared_ptr<StagingPool> staging;
  if (Device& first = *backend.devices.front(); !first.is_cpu()) {
    ASSIGN_OR_RETURN(auto block, PrivateBlock::Create(StagingPool::kPoolBytes));
    ASSIGN_OR_RETURN(block, first.Pin(std::move(block)));
    staging = std::make_shared<StagingPool>(std::move(block));
  }
  std::unique_ptr<Engine> engine(
      new Engine(std::move(backend), std::move(staging), std::move(store), options));
  if (options.keeper) {
    ASSIGN_OR_RETURN(engine->keeper_sync_,
                     KeeperSync::Start(*options.keeper, engine->bundles_, engine->pools_,
                                       engine->inherited_mappings_));
  }
  if (BundleStore* opened = engine->store()) {
    RETURN_IF_ERROR(opened->Restore(engine->bundles_, engine->pools_));
    engine->bundles_.SetStore(opened);
  }
  RETURN_IF_ERROR(engine->write_behind_.Start());
  return engine;
}

Engine::Engine(Backend backend, std::shared_ptr<StagingPool> staging,
               std::unique_ptr<BundleStore> store, const EngineOptions& options)
    : limits_(options.limits),
      backend_(std::move(backend)),
      staging_(std::move(staging)),
      pools_(backend_.devices, options.memory),
      budgets_(limits_.bookkeeping_bytes),
      store_(std::move(store)),
      bundles_(limits_.bundles, budgets_),
      leases_({*backend_.devices.front(), executor_, limits_, budgets_}),
      tiers_{pools_,
             bundles_,
             leases_,
             inherited_mappings_,
             staging_.get(),
             store_.get(),
             options.eviction_grace},
      peers_(tiers_, executor_, options.peers) {}

Engine::~Engine() {
  Close();
  if (store_) store_->Close();
  executor_.Stop();
}

void Engine::Close() {
  absl::Status reason = status();
  reason.Update(Error(Reason::kShuttingDown, "the daemon is shutting down"));
  leases_.Close(reason);
  write_behind_.Stop();
  if (keeper_sync_) keeper_sync_->Stop();
}

std::vector<std::shared_ptr<const Holder>> Engine::Holders(
    const std::optional<std::string>& tenant) {
  inherited_mappings_.DropEnded();
  return leases_.Holders(tenant);
}

absl::Status Engine::SetQuotas(const std::map<std::string, Quota>& quotas) {
  RETURN_IF_ERROR(pools_.SetQuotas(quotas));
  std::map<std::string, std::uint64_t> on_disk;
  for (const auto& [tenant, quota] : quotas) {
    if (quota.disk_bytes) on_disk[tenant] = *quota.disk_bytes;
  }
  if (store_) store_->accounts().SetQuotas(std::move(on_disk));
  return absl::OkStatus();
}

absl::Status Engine::status() const {
  RETURN_IF_ERROR(backend_.fault->status());
  return leases_.status();
}

DaemonInfo Engine::GetInfo(const Principal& principal) const {
  Limits limits = limits_;
  limits.bundles = bundles_.limit();
  return {.version = GPUMEMD_VERSION,
          .instance = fmt::format("{:016x}", leases_.instance()),
          .backend = backend_.name,
          .backend_reason = backend_.reason,
          .limits = limits,
          .tenant = principal.tenant,
          .role = principal.role,
          .may_map = principal.may_map,
          .model_roots = principal.model_roots,
          .has_state_dir = store_ != nullptr};
}

Usage Engine::GetUsage(const std::optional<std::string>& tenant) const {
  inherited_mappings_.DropEnded();
  const std::map<std::string, const Tenant*> known = leases_.Tenants();
  std::set<std::string> names = bundles_.Tenants();
  for (const auto& [name, activity] : known) names.insert(name);
  if (tenant) names = {*tenant};

  Usage usage = pools_.GetUsage(names);
  for (auto& [name, own] : usage.tenants) {
    const BundleTable::Totals totals = bundles_.TotalsOf(name);
    own.bundles = totals.bundles;
    own.bundle_bytes = totals.bytes;
    own.host_bytes = totals.host_bytes;
    if (store_) {
      own.disk_bytes = store_->accounts().UsedBy(name);
      own.disk_limit_bytes = store_->accounts().LimitOf(name);
    }
    if (const auto found = known.find(name); found != known.end()) AddActivity(*found->second, own);
    usage.bundles += own.bundles;
    usage.unkept_bundles += totals.at_risk;
    usage.leases += own.leases;
  }
  for (const auto& lease : leases_.List()) {
    if (names.contains(lease->options().tenant)) usage.handles += lease->objects().handle_count();
  }
  constexpr std::size_t kMostStranded = 1000;
  if (keeper_sync_) {
    usage.keeper = keeper_sync_->state();
    usage.stranded_bundles = keeper_sync_->Stranded(tenant, kMostStranded);
  }
  if (store_) {
    std::ranges::move(store_->Damaged(tenant, kMostStranded - usage.stranded_bundles.size()),
                      std::back_inserter(usage.stranded_bundles));
  }
  return usage;
}

}  // namespace gpumemd::server
