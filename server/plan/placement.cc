#include "server/plan/placement.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <vector>

#include "common/status.h"

namespace gpumemd::server {
namespace {

// A shard that has elements, at its place in a block.
struct Placed {
  const Region& region() {
    if (!listed) listed = layout->RegionOf(shard, origin);
    return *listed;
  }

  const Layout* layout;
  std::size_t shard;
  const Block* block;
  std::int64_t origin;
  Layout::Bounds bounds;
  std::optional<Region> listed;
};

void Place(const Layout& layout, std::span<const ShardView> shards, std::vector<Placed>& placed) {
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::optional<Layout::Bounds> bounds = layout.BoundsOf(i);
    if (!bounds) continue;
    const BlockAddress address = shards[i].view.address() + shards[i].offset;
    const auto origin = static_cast<std::int64_t>(address.offset);
    placed.push_back(
        {&layout, i, address.block, origin, {origin + bounds->begin, origin + bounds->end}});
  }
}

}  // namespace

absl::Status CheckBounds(const Layout& layout, std::span<const ShardView> shards) {
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const auto& [view, offset] = shards[i];
    if (&view.device() != layout.devices()[i]) {
      return Error(Reason::kInvalidArgument, "expected the {}'s shard {} on {}, found it on {}",
                   layout.name(), i, layout.devices()[i]->info().id, view.device().info().id);
    }
    const std::optional<Layout::Bounds> bounds = layout.BoundsOf(i);
    if (!bounds) continue;
    const __int128 begin = static_cast<__int128>(offset) + bounds->begin;
    const __int128 end = static_cast<__int128>(offset) + bounds->end;
    if (begin < 0 || end > view.size()) {
      return Error(Reason::kOutOfRange,
                   "the {}'s shard {} leaves its buffer: expected it within bytes 0 to {}, found "
                   "it from {} to {}",
                   layout.name(), i, view.size(), fmt::format("{}", begin), fmt::format("{}", end));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckApart(const Layout& to, std::span<const ShardView> to_shards, const Layout& from,
                        std::span<const ShardView> from_shards) {
  std::vector<Placed> placed;
  Place(to, to_shards, placed);
  Place(from, from_shards, placed);
  std::ranges::sort(
      placed, {}, [](const Placed& shard) { return std::tuple(shard.block, shard.bounds.begin); });
  OverlapSearch search;
  for (auto one = placed.begin(); one != placed.end(); ++one) {
    for (auto other = one + 1; other != placed.end() && other->block == one->block &&
                               other->bounds.begin < one->bounds.end;
         ++other) {
      if (one->layout != &to && other->layout != &to) continue;
      const Overlap found = search.Between(one->region(), other->region());
      if (found == Overlap::kNo) continue;
      const auto [written, second] =
          one->layout == &to ? std::pair(one, other) : std::pair(other, one);
      const std::string pair = fmt::format("the destination's shard {} and the {}'s shard {}",
                                           written->shard, second->layout->name(), second->shard);
      if (found == Overlap::kYes) {
        return Error(Reason::kInvalidArgument, "expected {} to be apart, found that they overlap",
                     pair);
      }
      return Error(Reason::kUnsupported,
                   "cannot tell whether {} overlap, as they interleave too intricately; put them "
                   "in separate ranges",
                   pair);
    }
    one->listed.reset();
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::server
