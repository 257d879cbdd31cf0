#include "server/tiers/survey.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "common/size.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

using Hold = Occupant::Hold;

// How long a worker that is idle may take to let go.
constexpr std::chrono::seconds kRecallTimeout(5);
constexpr std::size_t kMostNamed = 8;

void Raise(Occupant& occupant, Hold hold, std::string cause) {
  if (hold <= occupant.hold) return;
  occupant.hold = hold;
  occupant.cause = std::move(cause);
}

std::string NameOf(const LeaseInfo& lease) {
  return fmt::format("lease {} ({})", lease.id, Quote(lease.label));
}

// Tells what holds one tenant's bundles.
class HoldFinder {
 public:
  HoldFinder(const TierContext& context, const SurveyParams& params, const std::string& tenant)
      : context_(context),
        params_(params),
        tenant_(tenant),
        holders_(context.leases.Holders(tenant)) {}

  Occupant OfBuffers(const Bundle& bundle) {
    Occupant occupant = Describe(bundle);
    if (bundle.info.locked) Raise(occupant, Hold::kHeld, "locked");
    if (bundle.activity->pinned()) Raise(occupant, Hold::kInUse, "being opened, moved or copied");
    if (bundle.in_use()) {
      for (const auto& holder : holders_) {
        if (const auto held = holder->Describe(bundle.storages)) AddHolder(occupant, *held);
      }
    }
    ProtectFromOtherTenants(occupant);
    return occupant;
  }

  Occupant OfHostCopy(const Bundle& bundle) const {
    Occupant occupant = Describe(bundle);
    occupant.is_host_copy = true;
    if (bundle.resident()) return occupant;
    if (bundle.activity->pinned()) Raise(occupant, Hold::kHeld, "waking or being copied");
    ProtectFromOtherTenants(occupant);
    return occupant;
  }

 private:
  Occupant Describe(const Bundle& bundle) const {
    Occupant occupant{.key = {tenant_, bundle.info.name},
                      .version = bundle.info.version,
                      .activity = bundle.activity,
                      .last_use = bundle.last_use(),
                      .resident = bundle.resident()};
    if (const auto failed = params_.failed.find(occupant.key); failed != params_.failed.end()) {
      Raise(occupant, Hold::kHeld, failed->second);
    }
    return occupant;
  }

  void AddHolder(Occupant& occupant, const LeaseInfo& holder) {
    const std::string& name = occupant.key.name;
    const std::string by = " by " + NameOf(holder);
    const std::string holds = (holder.mapped_bytes.empty() ? "open" : "mapped") + by;
    const std::shared_ptr<Lease> lease = context_.leases.Find(holder.id);
    bool offered = false;
    for (const Offer& offer : OffersOf(lease.get())) {
      if (std::ranges::find(offer.names, name) == offer.names.end()) continue;
      offered = true;
      occupant.last_use = std::max(occupant.last_use, offer.changed);
      if (params_.own.contains({holder.id, name})) {
        Raise(occupant, Hold::kHeld, "in use by the caller");
      } else if (offer.in_use) {
        const bool blocked = params_.blocked.contains({holder.id, name});
        Raise(occupant, blocked ? Hold::kBlocked : Hold::kInUse, "in use" + by);
      } else if (holder.handles > 0) {
        Raise(occupant, Hold::kHeld, "open" + by);
      } else if (!offer.recall.expired() && now_ - offer.changed > kRecallTimeout) {
        Raise(occupant, Hold::kHeld, holds + ", which does not answer");
      } else {
        Raise(occupant, Hold::kOffered, holds);
      }
    }
    if (offered) {
      occupant.workers.push_back(lease);
      return;
    }
    // A worker's withdrawal may overtake the end of its mapping.
    const auto recalled = params_.recalled.find(occupant.key);
    const bool leaving =
        recalled != params_.recalled.end() && now_ - recalled->second < kRecallTimeout;
    Raise(occupant, leaving ? Hold::kOffered : Hold::kHeld, holds);
  }

  const std::vector<Offer>& OffersOf(Lease* lease) {
    const auto [offers, is_new] = offers_.try_emplace(lease ? lease->token().lease : 0);
    if (is_new && lease != nullptr) offers->second = lease->offers().List();
    return offers->second;
  }

  // Letting go counts as a use, so one that has been recalled is no longer judged by that.
  void ProtectFromOtherTenants(Occupant& occupant) const {
    if (tenant_ == params_.tenant) return;
    const bool recent =
        occupant.last_use > now_ - context_.grace && !params_.recalled.contains(occupant.key);
    if (recent || occupant.hold > Hold::kOffered) Raise(occupant, Hold::kHeld, "recently used");
  }

  const TierContext& context_;
  const SurveyParams& params_;
  const std::string& tenant_;
  const std::vector<std::shared_ptr<const Holder>> holders_;
  const Activity::Clock::time_point now_ = Activity::Clock::now();
  std::map<std::uint64_t, std::vector<Offer>> offers_;  // By lease.
};

// A block is freed only when all that is in it has gone.
class BlockShares {
 public:
  void Add(const Bundle& bundle, const BlockPool& pool, std::size_t occupant, bool held) {
    for (const Storage* storage : bundle.storages) {
      const Allocation* allocation = storage->allocation().get();
      if (allocation == nullptr || storage->pool().get() != &pool) continue;
      Users& users = blocks_[&allocation->block()];
      users.size = allocation->block().size();
      users.allocations = allocation->allocations_in_block();
      users.storages.insert(storage);
      users.occupants.push_back(occupant);
      users.held |= held;
    }
  }

  void ShareOut(std::vector<Occupant>& occupants) const {
    for (const auto& [block, users] : blocks_) {
      if (users.held || users.storages.size() < users.allocations) continue;
      const std::uint64_t count = users.occupants.size();
      for (const std::size_t index : users.occupants) {
        occupants[index].freeable += RoundUp(users.size, count) / count;
      }
    }
  }

 private:
  struct Users {
    std::uint64_t size = 0;
    std::uint64_t allocations = 0;
    StorageSet storages;
    std::vector<std::size_t> occupants;  // One for each storage of each.
    bool held = false;
  };

  absl::flat_hash_map<const Block*, Users> blocks_;
};

// The leases with the most in storage that no bundle has.
std::vector<std::string> DescribeLeases(const TierContext& context, const BlockPool& pool,
                                        const std::string& tenant) {
  const auto bundles = context.bundles.List(tenant);
  StorageSet published;
  for (const auto& bundle : bundles)
    published.insert(bundle->storages.begin(), bundle->storages.end());
  std::multimap<std::uint64_t, std::string, std::greater<>> by_size;
  for (const auto& holder : context.leases.Holders(tenant)) {
    if (const std::uint64_t bytes = holder->BytesIn(pool, published); bytes > 0) {
      by_size.emplace(
          bytes, fmt::format("{} ({} of buffers)", NameOf(holder->identity()), FormatSize(bytes)));
    }
  }
  std::vector<std::string> parts;
  for (auto& [bytes, text] : by_size) {
    if (parts.size() < kMostNamed) parts.push_back(std::move(text));
  }
  return parts;
}

}  // namespace

std::vector<Occupant> SurveyPool(const TierContext& context, const BlockPool& pool,
                                 const SurveyParams& params) {
  context.inherited_mappings.DropEnded();
  const bool has_lower_tier = !pool.device().is_cpu() || context.store != nullptr;
  std::vector<Occupant> occupants;
  BlockShares shares;
  for (const std::string& tenant : context.bundles.Tenants()) {
    HoldFinder finder(context, params, tenant);
    for (const BundleTable::Entry& bundle : context.bundles.List(tenant)) {
      const bool has_buffers = bundle->resident() || bundle->activity->filling();
      if (const std::uint64_t size = bundle->footprint->BytesIn(pool); size > 0 && has_buffers) {
        Occupant& occupant = occupants.emplace_back(finder.OfBuffers(*bundle));
        if (!has_lower_tier) Raise(occupant, Hold::kHeld, "no --state-dir to evict it to");
        occupant.size = size;
        if (!bundle->resident()) occupant.freeable = size;
        shares.Add(*bundle, pool, occupants.size() - 1, occupant.hold == Hold::kHeld);
      }
      if (const std::uint64_t size = bundle->host ? bundle->host->BytesIn(pool) : 0; size > 0) {
        Occupant& occupant = occupants.emplace_back(finder.OfHostCopy(*bundle));
        if (!has_lower_tier && !occupant.resident) Raise(occupant, Hold::kHeld, "its only copy");
        occupant.size = occupant.freeable = size;
      }
    }
  }
  shares.ShareOut(occupants);
  std::ranges::sort(occupants, {}, [&](const Occupant& occupant) {
    return std::tuple(!(occupant.is_host_copy && occupant.resident),
                      std::max(occupant.hold, Hold::kOffered),
                      !params.recalled.contains(occupant.key), occupant.last_use);
  });
  return occupants;
}

Occupant SurveyBundle(const TierContext& context, const Bundle& bundle,
                      const SurveyParams& params) {
  context.inherited_mappings.DropEnded();
  return HoldFinder(context, params, params.tenant).OfBuffers(bundle);
}

std::string DescribeHolders(const TierContext& context, const BlockPool& pool,
                            const std::string& tenant, std::vector<Occupant> occupants) {
  std::erase_if(occupants, [&](const Occupant& occupant) {
    return occupant.key.tenant != tenant ||
           (occupant.hold <= Hold::kOffered && occupant.freeable > 0);
  });
  std::ranges::stable_sort(occupants, std::greater(), &Occupant::size);
  std::vector<std::string> parts;
  for (const Occupant& occupant :
       std::span(occupants).first(std::min(occupants.size(), kMostNamed))) {
    parts.push_back(fmt::format("{} ({}, {})", Quote(occupant.key.name), FormatSize(occupant.size),
                                occupant.cause.empty() ? "in a shared block" : occupant.cause));
  }
  if (occupants.size() > kMostNamed) {
    parts.push_back(fmt::format("{} more bundles", occupants.size() - kMostNamed));
  }
  std::ranges::move(DescribeLeases(context, pool, tenant), std::back_inserter(parts));

  const BlockPool::Report report = pool.report();
  std::uint64_t of_others = 0;
  std::uint64_t of_daemon = report.cached_bytes;
  for (const auto& [name, usage] : report.tenants) {
    of_daemon += usage.reserved_bytes;
    if (name != tenant && !name.empty()) of_others += usage.reserved_bytes;
  }
  if (of_others > 0 && pool.LimitFor(tenant) == pool.limit()) {
    parts.push_back(fmt::format("other tenants ({})", FormatSize(of_others)));
  }
  const std::uint64_t total = pool.device().info().total_bytes;
  const std::uint64_t known = of_daemon + pool.FreeBytes().value_or(total);
  if (!pool.device().is_cpu() && known < total && pool.limit() == total) {
    parts.push_back(fmt::format("contexts and other processes ({})", FormatSize(total - known)));
  }
  return parts.empty() ? "" : "; held by " + Join(parts, "; ");
}

}  // namespace gpumemd::server
