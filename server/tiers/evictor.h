#pragma once

#include <map>
#include <mutex>
#include <set>

#include "server/tiers/survey.h"

namespace gpumemd::server {

// Who wants room, and how long it waits for workers to finish with what they have in use.
struct Requester {
  // Well within a call's usual deadline.
  static constexpr std::chrono::seconds kLeastWait{10};

  std::string tenant;
  Activity::Clock::time_point deadline = Activity::Clock::now() + kLeastWait;
  // The bundles that the requester itself has in use while it waits.
  std::set<HeldName> holding = {};
};

struct RoomRequest {
  std::shared_ptr<BlockPool> pool;
  std::uint64_t size = 0;
  // The room is for memory that the pool does not allocate, so only the device's free bytes count.
  bool external = false;
  // Evict what can be, even if that is not enough, and wait for no work.
  bool partial = false;
  // For external room: other tenants' bundles go only until this much is free.
  std::uint64_t size_from_others = 0;
};

// Makes room by demoting bundles, the least recently used first. Thread-safe.
//
// One thread at a time evicts from a pool. It never waits for a worker meanwhile, so those that
// wait for different things cannot hold each other up.
class Evictor {
 public:
  explicit Evictor(const TierContext& context) : context_(context) {}

  // Evicts until `attempt` no longer fails with kOutOfMemory, and returns its result. If that
  // cannot be, evicts nothing, and adds to the error who has the memory.
  absl::Status MakeRoom(const Requester& requester, const RoomRequest& request,
                        absl::FunctionRef<absl::Status()> attempt, Interrupt interrupt);

  // Evicts one bundle, having recalled it if its workers are idle.
  absl::Status Demote(const BundleTable::Key& key, std::uint64_t version, bool to_disk,
                      Interrupt interrupt);

  // Whether a thread is at work on the pool just now, rather than waiting for workers.
  bool IsEvicting(const BlockPool& pool);

 private:
  class Recalls;
  class Search;

  // These are called by a device's evicting thread.
  absl::Status Evict(const Occupant& victim, bool to_disk, Interrupt interrupt);
  absl::Status MakeHostRoom(const std::string& tenant, const RoomRequest& request,
                            Interrupt interrupt);

  absl::StatusOr<std::unique_lock<std::mutex>> BeginEvicting(const BlockPool& pool,
                                                             Interrupt interrupt);
  std::shared_ptr<void> MarkBlocked(const std::set<HeldName>& names);
  std::set<HeldName> Blocked() const;

  const TierContext& context_;

  mutable std::mutex mutex_;                         // Guards what follows.
  std::map<const BlockPool*, std::mutex> evicting_;  // A device's is taken before the host's.
  std::multiset<HeldName> blocked_;
};

}  // namespace gpumemd::server
