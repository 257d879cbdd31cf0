#include "server/tiers/evictor.h"

#include <algorithm>
#include <thread>

#include "common/status.h"
#include "server/log/log.h"
#include "server/tiers/demotion.h"

namespace gpumemd::server {
namespace {

// Sleeps for a small part of the time since `start`.
absl::Status PauseSince(Activity::Clock::time_point start, Interrupt interrupt) {
  using std::chrono::microseconds;
  const auto waited = std::chrono::floor<microseconds>(Activity::Clock::now() - start);
  std::this_thread::sleep_for(std::clamp(waited / 32, microseconds(200), microseconds(10'000)));
  return interrupt();
}

}  // namespace

// Asks workers to let go of bundles, and meanwhile keeps others from opening those again.
class Evictor::Recalls {
 public:
  void Recall(const Occupant& occupant, SurveyParams& params) {
    const auto mark = marks_.try_emplace(occupant.key, occupant.activity->MarkRecalled()).first;
    if (!occupant.workers.empty()) params.recalled[occupant.key] = Activity::Clock::now();
    for (const auto& worker : occupant.workers)
      worker->offers().Recall(occupant.key.name, mark->second);
  }

  void Cancel(const BundleTable::Key& key, SurveyParams& params) {
    marks_.erase(key);
    params.recalled.erase(key);
  }

 private:
  std::map<BundleTable::Key, Activity::Guard> marks_;
};

// One request's search for room. Its methods are called by the pool's evicting thread.
class Evictor::Search {
 public:
  enum class Progress : std::uint8_t { kEvicted, kWaiting };

  Search(Evictor& evictor, const Requester& requester, const RoomRequest& request,
         Interrupt interrupt)
      : evictor_(evictor),
        context_(evictor.context_),
        requester_(requester),
        request_(request),
        interrupt_(interrupt),
        params_{.tenant = requester.tenant, .own = requester.holding} {}

  // `refusal` says that memory has run out. It is the error if nothing can be done about that.
  absl::StatusOr<Progress> Step(const absl::Status& refusal) {
    ASSIGN_OR_RETURN(const BlockPool::Shortfall shortfall, FindShortfall());
    if (!requester_.holding.empty()) params_.blocked = evictor_.Blocked();
    std::vector<Occupant> occupants = SurveyPool(context_, *request_.pool, params_);
    const bool waits = !request_.partial && Activity::Clock::now() < requester_.deadline;
    const Occupant::Hold hardest = waits ? Occupant::Hold::kInUse : Occupant::Hold::kOffered;
    for (const Occupant& occupant : occupants) {
      if (occupant.hold > hardest) recalls_.Cancel(occupant.key, params_);
    }
    const auto [victims, suffice] = Choose(occupants, shortfall, hardest);
    if (suffice || (request_.partial && !victims.empty())) return EvictOrRecall(victims);

    const bool would_deadlock =
        waits && Choose(occupants, shortfall, Occupant::Hold::kBlocked).second;
    return MakeError(would_deadlock ? Reason::kBusy : Reason::kOutOfMemory,
                     MessageOf(refusal) + DescribeHolders(context_, *request_.pool,
                                                          requester_.tenant, std::move(occupants)));
  }

 private:
  absl::StatusOr<BlockPool::Shortfall> FindShortfall() {
    const BlockPool& pool = *request_.pool;
    BlockPool::Shortfall shortfall;
    if (request_.external) {
      ASSIGN_OR_RETURN(const std::uint64_t free, pool.FreeBytes());
      shortfall.of_pool = request_.size - std::min(free, request_.size);
      beyond_share_ = std::min(shortfall.of_pool,
                               request_.size - std::min(request_.size, request_.size_from_others));
    } else {
      ASSIGN_OR_RETURN(shortfall, pool.ShortfallFor(request_.size, requester_.tenant));
    }
    // A driver may refuse although its figures show room, so at least one bundle must go.
    if (shortfall.of_tenant == 0) shortfall.of_pool = std::max<std::uint64_t>(shortfall.of_pool, 1);
    return shortfall;
  }

  // The first occupants whose eviction would cover the shortfall, and whether they do. The tenant's
  // own come first if it is past its quota.
  std::pair<std::vector<const Occupant*>, bool> Choose(const std::vector<Occupant>& occupants,
                                                       BlockPool::Shortfall left,
                                                       Occupant::Hold hardest) const {
    std::vector<const Occupant*> chosen;
    std::vector<bool> taken(occupants.size());
    for (const bool for_quota : {true, false}) {
      for (std::size_t i = 0; i < occupants.size(); ++i) {
        const Occupant& occupant = occupants[i];
        const bool is_own = occupant.key.tenant == requester_.tenant;
        const bool helps =
            for_quota ? is_own && left.of_tenant > 0 : left.of_pool > (is_own ? 0 : beyond_share_);
        if (!helps || taken[i] || occupant.hold > hardest || occupant.freeable == 0) continue;
        taken[i] = true;
        chosen.push_back(&occupant);
        left.of_pool -= std::min(left.of_pool, occupant.freeable);
        if (for_quota) left.of_tenant -= std::min(left.of_tenant, occupant.freeable);
      }
    }
    return {chosen, left.of_pool == 0 && left.of_tenant == 0};
  }

  // Evicts only when no victim is held, as evicting some of them might not make enough room.
  absl::StatusOr<Progress> EvictOrRecall(const std::vector<const Occupant*>& victims) {
    if (std::ranges::any_of(victims,
                            [](const Occupant* v) { return v->hold != Occupant::Hold::kNone; })) {
      for (const Occupant* victim : victims) recalls_.Recall(*victim, params_);
      return Progress::kWaiting;
    }
    for (const Occupant* victim : victims) {
      if (!victim->is_host_copy) recalls_.Recall(*victim, params_);
    }
    // A caller that gives up will try again, and would never get further if its copies were undone.
    const auto unless_closed = [this] { return context_.leases.status(); };
    for (const Occupant* victim : victims) {
      RETURN_IF_ERROR(interrupt_());
      absl::Status status =
          evictor_.Evict(*victim, request_.pool->device().is_cpu(), unless_closed);
      if (status.ok()) continue;
      RETURN_IF_ERROR(interrupt_());
      const Reason reason = ReasonOf(status);
      if (reason == Reason::kDeviceLost) return status;
      if (reason == Reason::kBusy || reason == Reason::kVersionMismatch) return Progress::kWaiting;
      Log(Level::kWarning, "cannot evict {} of tenant {}: {}", Quote(victim->key.name),
          Quote(victim->key.tenant), MessageOf(status));
      params_.failed[victim->key] = "cannot be demoted: " + MessageOf(status);
      break;
    }
    return Progress::kEvicted;
  }

  Evictor& evictor_;
  const TierContext& context_;
  const Requester& requester_;
  const RoomRequest& request_;
  const Interrupt interrupt_;
  SurveyParams params_;
  Recalls recalls_;
  std::uint64_t beyond_share_ = 0;  // Of the shortfall, what other tenants need not make up for.
};

absl::Status Evictor::MakeRoom(const Requester& requester, const RoomRequest& request,
                               absl::FunctionRef<absl::Status()> attempt, Interrupt interrupt) {
  absl::Status status = attempt();
  if (ReasonOf(status) != Reason::kOutOfMemory) return status;
  if (!request.external && request.size > request.pool->LimitFor(requester.tenant)) return status;
  const auto blocked = MarkBlocked(requester.holding);
  const auto start = Activity::Clock::now();
  Search search(*this, requester, request, interrupt);
  // A survey is no snapshot, and can miss memory that changes hands. So it takes two to give up.
  bool found_nothing = false;
  while (true) {
    ASSIGN_OR_RETURN(auto lock, BeginEvicting(*request.pool, interrupt));
    for (auto progress = Search::Progress::kEvicted; progress == Search::Progress::kEvicted;) {
      context_.inherited_mappings.DropEnded();
      status = attempt();
      if (ReasonOf(status) != Reason::kOutOfMemory) return status;
      const absl::StatusOr<Search::Progress> step = search.Step(status);
      if (!step.ok() && (found_nothing || ReasonOf(step.status()) != Reason::kOutOfMemory)) {
        return step.status();
      }
      found_nothing = !step.ok();
      progress = step.value_or(Search::Progress::kWaiting);
    }
    lock.unlock();
    RETURN_IF_ERROR(PauseSince(start, interrupt));
  }
}

absl::Status Evictor::MakeHostRoom(const std::string& tenant, const RoomRequest& request,
                                   Interrupt interrupt) {
  ASSIGN_OR_RETURN(const auto lock, BeginEvicting(*request.pool, interrupt));
  const Requester requester{.tenant = tenant, .deadline = {}};
  Search search(*this, requester, request, interrupt);
  while (true) {
    absl::Status status = request.pool->ExpectRoom(request.size, tenant);
    if (ReasonOf(status) != Reason::kOutOfMemory) return status;
    RETURN_IF_ERROR(request.pool->Reclaim(interrupt));
    if (status = request.pool->ExpectRoom(request.size, tenant); status.ok()) return status;
    const auto progress = search.Step(status);
    // The error leaves out who holds host memory, which would only lengthen the one about the
    // device.
    if (!progress.ok() && ReasonOf(progress.status()) != Reason::kOutOfMemory)
      return progress.status();
    if (!progress.ok() || *progress == Search::Progress::kWaiting) return status;
  }
}

absl::Status Evictor::Evict(const Occupant& victim, bool to_disk, Interrupt interrupt) {
  Demotion demotion(context_, victim.key, victim.version, interrupt);
  if (victim.is_host_copy) return demotion.LeaveHost();
  if (to_disk) return demotion.LeaveDeviceForDisk();
  return demotion.LeaveDevice([&](const std::shared_ptr<BlockPool>& pool, std::uint64_t size) {
    return MakeHostRoom(victim.key.tenant, {pool, size}, interrupt);
  });
}

absl::Status Evictor::Demote(const BundleTable::Key& key, std::uint64_t version, bool to_disk,
                             Interrupt interrupt) {
  const auto start = Activity::Clock::now();
  SurveyParams params{key.tenant};
  Recalls recalls;
  while (true) {
    ASSIGN_OR_RETURN(BundleTable::Entry bundle, context_.bundles.Get(key, version));
    const std::shared_ptr<Activity> activity = bundle->activity;
    const std::shared_ptr<const Footprint> footprint = std::exchange(bundle, nullptr)->footprint;
    if (footprint->blocks.empty()) return absl::OkStatus();
    // A pin is the daemon's own, as for a delta, and passes by itself.
    RETURN_IF_ERROR(PollUntil(interrupt, [&] {
      return !activity->pinned() || Activity::Clock::now() > start + Requester::kLeastWait;
    }));
    // Not a pinned pool, whose lock making room in host memory would take again.
    const std::string& device = footprint->blocks.front().pool->device().info().id;
    ASSIGN_OR_RETURN(const auto pool, context_.pools.FindPool(device, /*pinned=*/false));
    ASSIGN_OR_RETURN(auto lock, BeginEvicting(*pool, interrupt));
    ASSIGN_OR_RETURN(bundle, context_.bundles.Get(key, version));
    const Occupant victim = SurveyBundle(context_, *bundle, params);
    const bool on_gpu = bundle->footprint->on_gpu();
    bundle.reset();
    if (victim.hold > Occupant::Hold::kOffered) {
      return Error(Reason::kBusy, "{} cannot be demoted while it is {}", Quote(key.name),
                   victim.cause);
    }
    if (victim.hold == Occupant::Hold::kNone) {
      absl::Status status;
      if (victim.resident) status = Evict(victim, to_disk || !on_gpu, interrupt);
      if (status.ok() && to_disk) status = Demotion(context_, key, version, interrupt).LeaveHost();
      if (ReasonOf(status) != Reason::kBusy)
        return Annotate(status, "cannot demote " + Quote(key.name));
    }
    recalls.Recall(victim, params);
    lock.unlock();
    RETURN_IF_ERROR(PauseSince(start, interrupt));
  }
}

bool Evictor::IsEvicting(const BlockPool& pool) {
  const std::lock_guard lock(mutex_);
  return !std::unique_lock(evicting_[&pool], std::try_to_lock);
}

absl::StatusOr<std::unique_lock<std::mutex>> Evictor::BeginEvicting(const BlockPool& pool,
                                                                    Interrupt interrupt) {
  std::unique_lock map_lock(mutex_);
  std::unique_lock lock(evicting_[&pool], std::defer_lock);
  map_lock.unlock();
  RETURN_IF_ERROR(PollUntil(interrupt, [&lock] { return lock.try_lock(); }));
  return lock;
}

std::shared_ptr<void> Evictor::MarkBlocked(const std::set<HeldName>& names) {
  const std::lock_guard lock(mutex_);
  blocked_.insert(names.begin(), names.end());
  return {this, [this, &names](void*) {
            const std::lock_guard lock(mutex_);
            for (const HeldName& name : names) blocked_.erase(blocked_.find(name));
          }};
}

std::set<HeldName> Evictor::Blocked() const {
  const std::lock_guard lock(mutex_);
  return {blocked_.begin(), blocked_.end()};
}

}  // namespace gpumemd::server
