#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "common/base/executor.h"
#include "server/peers/delta.h"

namespace gpumemd::server {

// Gives a name that other daemons copy the deltas between its last versions. They are made as a
// version is replaced, while both are there anyway, so that the earlier one's memory need not be
// kept. They are on the heap, and the oldest give way. Thread-safe.
class DeltaCache {
 public:
  // The references must outlive this, and `executor` must stop first.
  DeltaCache(const TierContext& context, Executor& executor, std::uint64_t limit);

  // Says that `next` is to replace the name's current version. It holds that version from now on.
  void Link(const BundleTable::Key& key, const Bundle& next);
  // As BundleTable::Put. Links `next` unless that is done, and makes its delta in the background.
  absl::StatusOr<BundleInfo> Put(const BundleTable::Key& key, Bundle next,
                                 std::optional<std::uint64_t> expected);

 private:
  void CompleteLater(std::shared_ptr<Delta> delta, BundleChunks::Pointer later);
  bool EvictOneBefore(const Delta& delta);

  const TierContext& context_;
  Executor& executor_;
  const std::shared_ptr<Budget> budget_;  // Null if none are to be kept.

  std::mutex mutex_;                         // Guards what follows.
  std::deque<std::weak_ptr<Delta>> deltas_;  // From the oldest.
};

// What turns a chunk with the bytes of `base_digest` into that of `later`, in order. Nothing if the
// deltas do not reach back that far, or the packed chunk would be about as short.
std::optional<std::vector<Delta::Patch>> PatchesSince(const std::string& base_digest,
                                                      const BundleChunks& later, std::size_t index);

}  // namespace gpumemd::server
