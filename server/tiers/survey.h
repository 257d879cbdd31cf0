// Finding which bundles could make room, and what keeps the others where they are.

#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/tiers/context.h"

namespace gpumemd::server {

// A bundle that takes some of a pool. It keeps no memory alive.
struct Occupant {
  // From the easiest to evict.
  enum class Hold : std::uint8_t {
    kNone,
    kOffered,  // Its workers are idle, and let go when they are asked.
    kInUse,    // They do so when their work is done.
    kBlocked,  // One of them is waiting for room itself, and cannot let go meanwhile.
    kHeld,
  };

  BundleTable::Key key;
  std::uint64_t version = 0;
  std::shared_ptr<Activity> activity;
  Activity::Clock::time_point last_use;
  // What it takes is its host copy. If it is resident too, that is redundant.
  bool is_host_copy = false;
  bool resident = false;
  std::uint64_t size = 0;
  // Its share of the blocks that evictions would free; a block may have other storage too.
  std::uint64_t freeable = 0;
  Hold hold = Hold::kNone;
  std::string cause = {};  // Of the hold: "locked".
  std::vector<std::shared_ptr<Lease>> workers = {};
};

// A name that a lease has in use.
using HeldName = std::pair<std::uint64_t, std::string>;

struct SurveyParams {
  std::string tenant;  // That wants the room.
  // What the one who asks holds while it waits, and what others who wait do.
  std::set<HeldName> own = {};
  std::set<HeldName> blocked = {};
  // Those that it has recalled, with the time at which their workers last had an offer.
  std::map<BundleTable::Key, Activity::Clock::time_point> recalled = {};
  // Those that it could not demote.
  std::map<BundleTable::Key, std::string> failed = {};
};

// In the order in which to evict them.
std::vector<Occupant> SurveyPool(const TierContext& context, const BlockPool& pool,
                                 const SurveyParams& params);
// Of one resident bundle's buffers, without their sizes.
Occupant SurveyBundle(const TierContext& context, const Bundle& bundle, const SurveyParams& params);

// Who has the pool's memory, for an error: "; held by ...". It names nothing of other tenants.
std::string DescribeHolders(const TierContext& context, const BlockPool& pool,
                            const std::string& tenant, std::vector<Occupant> occupants);

}  // namespace gpumemd::server
