#include "server/peers/delta_cache.h"

#include <algorithm>
#include <set>

#include "common/status.h"
#include "server/sync/parallel.h"

namespace gpumemd::server {
namespace {

// A follower that is slower than its trainer skips versions.
constexpr std::size_t kMostDeltas = 16;
constexpr int kPatchMakers = 8;

// Drops the oldest deltas: those whose base no other daemon has, and those that would take the
// total past half of the bundle.
Content::History Trimmed(Content::History history, std::uint64_t bundle_bytes) {
  std::uint64_t bytes = 0;
  auto first = history.end();
  for (auto each = history.end();
       each != history.begin() && std::cmp_less(history.end() - each, kMostDeltas);) {
    if (bytes += (*--each)->bytes(); bytes > bundle_bytes / 2) break;
    if ((*each)->base_is_shared()) first = each;
  }
  history.erase(history.begin(), first);
  return history;
}

// Makes allocations that need the bundle's memory wait while the result lives, rather than fail.
std::shared_ptr<void> AnnounceFree(const BundleChunks& bundle) {
  std::set<std::shared_ptr<BlockPool>> pools;
  for (const auto& block : bundle.blocks()) pools.insert(block->arena()->pool());
  std::shared_ptr<void> announced;
  for (const auto& pool : pools) {
    announced = {nullptr, [pool, id = pool->BeginFree(), announced](void*) { pool->EndFree(id); }};
  }
  return announced;
}

}  // namespace

DeltaCache::DeltaCache(const TierContext& context, Executor& executor, std::uint64_t limit)
    : context_(context),
      executor_(executor),
      budget_(limit > 0 ? std::make_shared<Budget>("deltas", limit) : nullptr) {}

void DeltaCache::Link(const BundleTable::Key& key, const Bundle& next) {
  const auto is_wanted = [](const Content& content) {
    return content.shared() || !content.history().empty();
  };
  if (!budget_ || !next.content->history().empty()) return;
  if (const auto current = context_.bundles.Get(key);
      !current.ok() || !is_wanted(*(*current)->content))
    return;
  auto earlier = BundleChunks::OfCurrent(context_, key);
  if (!earlier.ok()) return;
  std::uint64_t bundle_bytes = 0;
  for (const Chunk& chunk : (*earlier)->chunks()) bundle_bytes += chunk.size;
  Content::History history = (*earlier)->content().history();
  const auto delta = std::make_shared<Delta>(*std::move(earlier), budget_,
                                             std::bind_front(&DeltaCache::EvictOneBefore, this));
  history.push_back(delta);
  next.content->set_history(Trimmed(std::move(history), bundle_bytes));
  const std::lock_guard lock(mutex_);
  std::erase_if(deltas_, std::mem_fn(&std::weak_ptr<Delta>::expired));
  deltas_.push_back(delta);
}

absl::StatusOr<BundleInfo> DeltaCache::Put(const BundleTable::Key& key, Bundle next,
                                           std::optional<std::uint64_t> expected) {
  Link(key, next);
  const Content::History history = next.content->history();
  if (history.empty()) return context_.bundles.Put(key, std::move(next), expected);
  ASSIGN_OR_RETURN(BundleChunks::Pointer later, BundleChunks::OfDraft(context_, next));
  ASSIGN_OR_RETURN(BundleInfo info, context_.bundles.Put(key, std::move(next), expected));
  CompleteLater(history.back(), std::move(later));
  return info;
}

void DeltaCache::CompleteLater(std::shared_ptr<Delta> delta, BundleChunks::Pointer later) {
  std::shared_ptr<void> announced = AnnounceFree(*delta->earlier());
  auto complete = [this, delta = std::move(delta), later = std::move(later),
                   announced = std::move(announced)]() mutable {
    const auto make = [&](int, std::uint64_t index, Interrupt) {
      if (!executor_.stopping()) delta->Make(*later, index);
      return absl::OkStatus();
    };
    InParallel(kPatchMakers, later->chunks().size(), make, Uninterrupted).IgnoreError();
    if (!executor_.stopping()) delta->ReleaseEarlier();
    later = nullptr;
    announced = nullptr;
  };
  executor_.Run(std::move(complete)).IgnoreError();  // It then runs later.
}

bool DeltaCache::EvictOneBefore(const Delta& delta) {
  std::vector<std::shared_ptr<Delta>> older;  // One may end here, which must be after the lock.
  const std::lock_guard lock(mutex_);
  for (const std::weak_ptr<Delta>& weak : deltas_) {
    const std::shared_ptr<Delta>& each = older.emplace_back(weak.lock());
    if (each.get() == &delta) break;
    if (each && each->Clear()) return true;
  }
  return false;
}

std::optional<std::vector<Delta::Patch>> PatchesSince(const std::string& base_digest,
                                                      const BundleChunks& later,
                                                      std::size_t index) {
  const Content::History history = later.content().history();
  const auto newest =
      std::ranges::find(history.rbegin(), history.rend(), base_digest, &Delta::base_digest);
  if (base_digest.empty() || newest == history.rend()) return std::nullopt;
  std::vector<Delta::Patch> patches;
  std::uint64_t bytes = 0;
  for (auto delta = std::prev(newest.base()); delta != history.end(); ++delta) {
    Delta::Patch patch =
        *delta == history.back() ? (*delta)->Make(later, index) : (*delta)->Find(index);
    if (!patch) return std::nullopt;
    bytes += patch->size();
    if (bytes > later.chunks()[index].size / 2) return std::nullopt;
    if (!patch->empty()) patches.push_back(std::move(patch));
  }
  return patches;
}

}  // namespace gpumemd::server
