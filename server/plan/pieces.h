// Cuts a copy between blocked layouts into pieces: strided copies from one shard to one shard.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "server/device/strided_copy.h"
#include "server/plan/layout.h"

namespace gpumemd::server {

// A cell of a grid, and an offset in its shards.
struct Position {
  std::int64_t cell = 0;
  std::int64_t offset = 0;
};

struct Piece {
  Position to;
  Position from;
  Axes axes;
};

// The indices of a mode from `begin` up to `end`.
struct Window {
  std::int64_t begin;
  std::int64_t end;
};

// The pieces of a copy. Each mode is cut by itself, and a piece is one segment of each, so this
// takes memory for the sum of those counts rather than their product.
class Pieces {
 public:
  // Copies a window of each pair of modes. Nothing if that takes more than `limit` pieces.
  static std::optional<Pieces> Cut(std::span<const BlockedMode> to,
                                   std::span<const BlockedMode> from,
                                   std::span<const Window> windows, std::int64_t limit);

  std::int64_t count() const { return count_; }
  std::uint64_t BookkeepingBytes() const {
    std::uint64_t bytes = 0;
    for (const auto& segments : segments_) bytes += segments.capacity() * sizeof(Segment);
    return bytes;
  }
  // Stops at the first error.
  absl::Status ForEach(absl::FunctionRef<absl::Status(const Piece&)> visit) const;

 private:
  // Indices of one mode that are on one shard at each end.
  struct Segment {
    Position to;
    Position from;
    // Within a block, over the blocks within the other end's block, and over the whole pattern.
    std::array<Axis, 3> axes;
  };

  class Cutter;

  std::vector<std::vector<Segment>> segments_;  // By mode.
  std::int64_t count_ = 1;
};

}  // namespace gpumemd::server
