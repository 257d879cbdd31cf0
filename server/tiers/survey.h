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
  // Whether it takes this pool with its host copy, which is redundant if it is also resident.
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
  // The names that the requester holds while it waits, and those that other waiting requesters
  // hold.
  std::set<HeldName> own = {};
  std::set<HeldName> blocked = {};
  // The bundles that the requester has recalled, and when their workers last had an offer.
  std::map<BundleTable::Key, Activity::Clock::time_point> recalled = {};
  // The bundles that could not be demoted, and why.
  std::map<BundleTable::Key, std::string> failed = {};
};

// The pool's occupants, in the order in which to evict them.
std::vector<Occupant> SurveyPool(const TierContext& context, const BlockPool& pool,
                                 const SurveyParams& params);
// The occupant for one resident bundle's buffers, without their sizes.
Occupant SurveyBundle(const TierContext& context, const Bundle& bundle, const SurveyParams& params);

// Who has the pool's memory, for an error: "; held by ...". It names nothing of other tenants.
std::string DescribeHolders(const TierContext& context, const BlockPool& pool,
                            const std::string& tenant, std::vector<Occupant> occupants);

}  // namespace gpumemd::server
