#include "server/operations/residency.h"

#include "common/size.h"
#include "common/status.h"
#include "server/log/log.h"
#include "server/operations/load.h"
#include "server/sources/url.h"

namespace gpumemd::server {
namespace {

absl::Status NotResident(const std::string& name) {
  return Error(Reason::kBusy, "{} is not resident", Quote(name));
}

// Loads a name that the table lacks, if it is a declared model. On success the caller looks it up
// again.
absl::Status LoadAbsent(Caller& caller, const WakeParams& params, const absl::Status& absent) {
  Engine& engine = caller.engine();
  const BundleTable::Key key = caller.KeyOf(params.name);
  if (const std::optional<DeclaredModel> model = engine.declared_models().Find(key)) {
    if (params.resident_only) return NotResident(params.name);
    return LoadDeclared(engine, *model, /*wake=*/true, caller.interrupt());
  }
  const absl::Status damage = engine.store() ? engine.store()->DamageOf(key) : absl::OkStatus();
  if (damage.ok()) return absent;
  return Annotate(damage, "cannot open " + Quote(key.name));
}

// Loads a version that could not be woken from its source. On success the caller looks the name up
// again.
absl::Status LoadAgain(Caller& caller, const WakeParams& params, std::uint64_t version,
                       const absl::Status& damage) {
  Engine& engine = caller.engine();
  const BundleTable::Key key = caller.KeyOf(params.name);
  const auto current = engine.bundles().Get(key, version);
  if (!current.ok()) return absl::OkStatus();
  const Bundle& bundle = **current;
  Log(bundle.disk ? Level::kError : Level::kInfo, "tenant {}: {}", Quote(key.tenant),
      MessageOf(damage));
  const std::optional<DeclaredModel> model = engine.declared_models().Find(key);
  const bool is_declared = model && ShownSource(model->source) == bundle.info.source_path;
  if (!is_declared && !bundle.can_be_loaded_again()) {
    if (engine.store() != nullptr && engine.bundles().Forget(key, version).ok()) {
      engine.store()->MarkDamaged(key, damage);
    }
    return damage;
  }
  const bool follows = bundle.info.follows;
  const LoadParams load{.name = key.name,
                        .path = is_declared ? model->source : bundle.info.source_path,
                        .model_roots = is_declared ? model->model_roots : params.model_roots,
                        .device = bundle.OnlyDevice(),
                        .expected_version = version,
                        .metadata = bundle.AddedMetadata(),
                        .follow = follows ? LoadParams::Follow::kBegin : LoadParams::Follow::kNo,
                        .if_demoted = LoadParams::IfDemoted::kReadAgain};
  const absl::Status status = LoadAsDaemon(engine, key.tenant, load, caller.interrupt());
  if (ReasonOf(status) == Reason::kVersionMismatch) return absl::OkStatus();
  return Annotate(status, MessageOf(damage) + ", nor load it again");
}

}  // namespace

absl::StatusOr<Resident> MakeResident(Caller& caller, const WakeParams& params) {
  Requester requester{caller.lease().options().tenant};
  if (params.wait.count() > 0) requester.deadline = Activity::Clock::now() + params.wait;
  for (const std::string& name : params.holding) {
    requester.holding.emplace(caller.lease().token().lease, name);
  }
  Waker::Mode mode = Waker::Mode::kAtOnce;
  if (params.wait.count() > 0 && params.holding.empty()) mode = Waker::Mode::kInTurn;
  if (params.resident_only) mode = Waker::Mode::kResidentOnly;

  for (bool loaded = false;; loaded = true) {
    std::uint64_t version = kAbsent;
    auto resident =
        caller.engine().waker().Wake(requester, params.name, mode, caller.interrupt(), &version);
    if (ReasonOf(resident.status()) == Reason::kUnknownBundle) {
      RETURN_IF_ERROR(LoadAbsent(caller, params, resident.status()));
    } else if (ReasonOf(resident.status()) == Reason::kBadFile) {
      RETURN_IF_ERROR(LoadAgain(caller, params, version, resident.status()));
    } else {
      if (resident.ok()) resident->was_demoted |= loaded;
      return resident;
    }
    RETURN_IF_ERROR(caller.interrupt()());
  }
}

absl::Status LoadDeclared(Engine& engine, const DeclaredModel& model, bool wake,
                          Interrupt interrupt) {
  const LoadParams params{
      .name = model.key.name,
      .path = model.source,
      .model_roots = model.model_roots,
      .device = model.device,
      .follow = model.follow ? LoadParams::Follow::kBegin : LoadParams::Follow::kNo,
      .if_demoted = wake ? LoadParams::IfDemoted::kWake : LoadParams::IfDemoted::kLeave};
  absl::Status status = LoadAsDaemon(engine, model.key.tenant, params, interrupt);
  if (status.ok() && model.load == DeclaredModel::Load::kLocked) {
    status = SetLocked(engine, model.key, true, /*declared=*/true).status();
  }
  return Annotate(status, "cannot load the declared model " + Quote(model.key.name));
}

absl::StatusOr<BundleInfo> Lock(Caller& caller, const WakeParams& params) {
  while (true) {
    ASSIGN_OR_RETURN(const Resident resident, MakeResident(caller, params));
    ASSIGN_OR_RETURN(BundleInfo info, SetLocked(caller.engine(), caller.KeyOf(params.name), true));
    if (info.tier == Tier::kDevice) return info;  // Else a new version has come and gone.
  }
}

absl::StatusOr<BundleInfo> SetLocked(Engine& engine, const BundleTable::Key& key, bool locked,
                                     bool declared) {
  while (true) {
    ASSIGN_OR_RETURN(const BundleTable::Entry current, engine.bundles().Get(key));
    if (current->info.locked == locked && current->lock_is_declared == declared)
      return current->CurrentInfo();
    const auto changed = engine.bundles().Update(key, current->info.version, [&](Bundle& bundle) {
      bundle.info.locked = locked;
      bundle.lock_is_declared = declared;
      return absl::OkStatus();
    });
    if (changed.ok()) return (*changed)->CurrentInfo();
    if (ReasonOf(changed.status()) != Reason::kVersionMismatch) return changed.status();
  }
}

absl::StatusOr<BundleInfo> Demote(Caller& caller, const std::string& name, bool to_disk,
                                  std::optional<std::uint64_t> expected_version) {
  Engine& engine = caller.engine();
  const BundleTable::Key key = caller.KeyOf(name);
  ASSIGN_OR_RETURN(BundleTable::Entry bundle, engine.bundles().Get(key, expected_version));
  const std::uint64_t version = bundle->info.version;
  const std::shared_ptr<const Footprint> footprint = std::exchange(bundle, nullptr)->footprint;
  RETURN_IF_ERROR(engine.evictor().Demote(key, version, to_disk, caller.interrupt()));
  // Whoever asked for the room may want it as soon as they hear back.
  absl::flat_hash_set<BlockPool*> vacated;
  for (const Footprint::Block& block : footprint->blocks) vacated.insert(block.pool.get());
  for (BlockPool* pool : vacated) pool->Reclaim(caller.interrupt()).IgnoreError();
  ASSIGN_OR_RETURN(bundle, engine.bundles().Get(key, version));
  return bundle->CurrentInfo();
}

absl::StatusOr<std::uint64_t> MakeRoom(Caller& caller, std::string_view device, std::uint64_t size,
                                       bool partial) {
  Engine& engine = caller.engine();
  ASSIGN_OR_RETURN(const auto pool, engine.pools().FindPool(device, /*pinned=*/false));
  std::uint64_t free = 0;
  const auto attempt = [&]() -> absl::Status {
    RETURN_IF_ERROR(pool->Reclaim(caller.interrupt()));
    ASSIGN_OR_RETURN(free, pool->FreeBytes());
    if (free >= size) return absl::OkStatus();
    return Error(Reason::kOutOfMemory, "{} is out of memory: requested {} bytes ({}), free {} ({})",
                 pool->device().info().id, size, FormatSize(size), free, FormatSize(free));
  };
  // No tenant can displace others by more than it could allocate.
  const LeaseOptions& lease = caller.lease().options();
  const std::uint64_t share = lease.read_only ? 0 : pool->QuotaLeftOf(lease.tenant);
  const absl::Status status = engine.evictor().MakeRoom(
      {lease.tenant}, {pool, size, /*external=*/true, partial, share}, attempt, caller.interrupt());
  if (!partial || ReasonOf(status) != Reason::kOutOfMemory) RETURN_IF_ERROR(status);
  return free;
}

absl::StatusOr<bool> Unpublish(Engine& engine, const BundleTable::Key& key,
                               std::optional<std::uint64_t> expected_version) {
  ASSIGN_OR_RETURN(const bool kept, engine.bundles().Remove(key, expected_version));
  Log(Level::kInfo, "removed {} of tenant {}", Quote(key.name), Quote(key.tenant));
  return kept;
}

}  // namespace gpumemd::server
