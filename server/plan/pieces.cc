#include "server/plan/pieces.h"

#include <algorithm>
#include <numeric>

#include "common/status.h"

namespace gpumemd::server {

// Cuts one pair of modes.
class Pieces::Cutter {
 public:
  Cutter(const BlockedMode& to, const BlockedMode& from, std::int64_t limit)
      : to_(to), from_(from), limit_(limit) {}

  // Gives up once there are more than the limit.
  std::vector<Segment> Cut(Window window) && {
    // Both ends are back at the start of a block on their first shard after a period.
    const std::int64_t length = window.end - window.begin;
    const std::int64_t to_round = Round(to_);
    const std::int64_t from_round = Round(from_);
    const std::int64_t factor = to_round / std::gcd(to_round, from_round);
    if (factor <= length / 2 / from_round) {
      const std::int64_t period = factor * from_round;
      CutPattern({window.begin, window.begin + period}, {length / period, period});
      window.begin += length / period * period;
    }
    CutPattern(window, {});
    return std::move(segments_);
  }

 private:
  // `count` indices, `step` apart.
  struct Repetition {
    std::int64_t count = 1;
    std::int64_t step = 0;
  };

  // The indices in one block of each shard, or all of them if that is fewer.
  static std::int64_t Round(const BlockedMode& mode) {
    return mode.shard_count > mode.extent / mode.block_size ? mode.extent
                                                            : mode.block_size * mode.shard_count;
  }

  // Within each of the larger blocks, the whole smaller blocks of a shard make one segment.
  void CutPattern(Window window, Repetition periods) {
    const BlockedMode& fine = to_.block_size < from_.block_size ? to_ : from_;
    const std::int64_t coarse = std::max(to_.block_size, from_.block_size);
    const std::int64_t size = fine.block_size;
    for (std::int64_t at = window.begin; at < window.end && std::ssize(segments_) <= limit_;) {
      const std::int64_t stop = std::min(window.end, ((at / coarse) + 1) * coarse);
      const std::int64_t first = std::min(stop, (at + size - 1) / size * size);
      const std::int64_t blocks = (stop - first) / size;
      const std::int64_t tail = first + (blocks * size);
      if (at < first) Add(at, first - at, {}, periods);
      for (std::int64_t i = 0; i < std::min(blocks, fine.shard_count); ++i) {
        Add(first + (i * size), size, {((blocks - 1 - i) / fine.shard_count) + 1, Round(fine)},
            periods);
      }
      if (tail < stop) Add(tail, stop - tail, {}, periods);
      at = stop;
    }
  }

  void Add(std::int64_t index, std::int64_t length, Repetition blocks, Repetition periods) {
    const Position to{to_.CellOf(index), to_.OffsetOf(index)};
    const Position from{from_.CellOf(index), from_.OffsetOf(index)};
    const auto axis = [&](Repetition repetition) {
      const std::int64_t next = repetition.count > 1 ? index + repetition.step : index;
      return Axis{repetition.count, to_.OffsetOf(next) - to.offset,
                  from_.OffsetOf(next) - from.offset};
    };
    segments_.push_back({to, from, {axis({length, 1}), axis(blocks), axis(periods)}});
  }

  const BlockedMode& to_;
  const BlockedMode& from_;
  const std::int64_t limit_;
  std::vector<Segment> segments_;
};

std::optional<Pieces> Pieces::Cut(std::span<const BlockedMode> to,
                                  std::span<const BlockedMode> from,
                                  std::span<const Window> windows, std::int64_t limit) {
  Pieces pieces;
  for (std::size_t i = 0; i < windows.size(); ++i) {
    pieces.segments_.push_back(Cutter(to[i], from[i], limit / pieces.count_).Cut(windows[i]));
    pieces.count_ *= std::ssize(pieces.segments_.back());
    if (pieces.count_ > limit) return std::nullopt;
  }
  return pieces;
}

absl::Status Pieces::ForEach(absl::FunctionRef<absl::Status(const Piece&)> visit) const {
  for (std::int64_t number = 0; number < count_; ++number) {
    Piece piece;
    std::size_t rest = number;
    for (const std::vector<Segment>& segments : segments_) {
      const Segment& segment = segments[rest % segments.size()];
      rest /= segments.size();
      piece.to = {piece.to.cell + segment.to.cell, piece.to.offset + segment.to.offset};
      piece.from = {piece.from.cell + segment.from.cell, piece.from.offset + segment.from.offset};
      std::ranges::copy_if(segment.axes, std::back_inserter(piece.axes),
                           [](const Axis& axis) { return axis.extent > 1; });
    }
    RETURN_IF_ERROR(visit(piece));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::server
