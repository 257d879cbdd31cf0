// The checks that need a run's memory, and not only its plan.

#pragma once

#include <span>

#include "server/memory/storage.h"
#include "server/plan/layout.h"

namespace gpumemd::server {

// A shard's memory, and the offset in it of the element with all indices zero.
struct ShardView {
  View view;
  std::uint64_t offset;
};

// Each of `shards`, of which there are as many as the layout has, is on its device and holds all
// its elements.
absl::Status CheckBounds(const Layout& layout, std::span<const ShardView> shards);

// No byte of a destination's shard is also another shard's. The bounds must have been checked.
absl::Status CheckApart(const Layout& to, std::span<const ShardView> to_shards, const Layout& from,
                        std::span<const ShardView> from_shards);

}  // namespace gpumemd::server
