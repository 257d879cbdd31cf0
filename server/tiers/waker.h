#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>

#include "server/tiers/evictor.h"

namespace gpumemd::server {

// A bundle that stays resident while this lives.
struct Resident {
  BundleTable::Entry bundle;
  Activity::Guard pin;
  bool was_demoted = false;
};

// Keeps a name's current version from going to a lower tier than it is in, which may be any.
absl::StatusOr<Resident> PinCurrent(const BundleTable& bundles, const BundleTable::Key& key);

// Allocates the footprint's blocks that are in `pool`, into `blocks`. It takes all or none, so that
// a caller that waits for room holds no part of it. It evicts nothing.
absl::Status AllocateBlocksIn(const std::shared_ptr<BlockPool>& pool, const Footprint& footprint,
                              const std::string& tenant,
                              std::vector<std::shared_ptr<Allocation>>& blocks,
                              Interrupt interrupt);

// Brings bundles back to their devices. Thread-safe.
class Waker {
 public:
  enum class Mode : std::uint8_t {
    kResidentOnly,  // Fails with kBusy instead of waking.
    kAtOnce,
    // For workers, who would otherwise take a bundle back as soon as they have let go of it: waits
    // while it is recalled, and then behind those of the tenant who came earlier.
    kInTurn,
  };

  Waker(const TierContext& context, Evictor& evictor) : context_(context), evictor_(evictor) {}

  // The name's current version. Fails with kBadFile if that has no copy, or only a damaged one;
  // `version` then says which it was.
  absl::StatusOr<Resident> Wake(const Requester& requester, const std::string& name, Mode mode,
                                Interrupt interrupt, std::uint64_t* version = nullptr);

 private:
  // Identifies the line in which one tenant's wakes wait for one pool.
  using LineKey = std::pair<std::string, const BlockPool*>;
  // What a bundle's Activity says while a thread promotes it.
  struct Marks {
    Activity::Guard waking;
    Activity::Guard filling;
  };

  // Returns at the head of the line, at the deadline, or once the bundle needs no eviction.
  absl::StatusOr<std::shared_ptr<void>> AwaitTurn(const LineKey& line, const BundleTable::Key& key,
                                                  Activity::Clock::time_point deadline,
                                                  Interrupt interrupt);
  absl::Status Promote(const Requester& requester, const BundleTable::Key& key,
                       std::uint64_t version, Interrupt interrupt);
  // Sets `marks` only when there is room, so that other threads never wait for one that is itself
  // waiting for room. Fails with kAbandoned if another thread is waking the bundle, or has woken
  // it.
  absl::StatusOr<std::vector<std::shared_ptr<Allocation>>> AllocateBlocks(
      const Requester& requester, const Bundle& bundle, Marks& marks, Interrupt interrupt);

  const TierContext& context_;
  Evictor& evictor_;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable line_moved_;
  std::map<LineKey, std::list<char>> lines_;
};

}  // namespace gpumemd::server
