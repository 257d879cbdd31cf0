#include "server/device/cuda/kernels/tiling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "server/device/cuda/kernels/tiled.h"

namespace gpumemd::kernels {
namespace {

using std::int64_t;

// Both images and their tables. Five blocks fit a multiprocessor of 228 KiB, and every GPU gives a
// block this much without being asked.
constexpr int64_t kSharedBytes = 44 * 1024;
// If the destination's rows split sectors, they are made this many times as long as the source's.
constexpr int64_t kDestinationWeight = 4;
// Longer rows have too few edges for trimming to pay.
constexpr int64_t kMaxTrimmedRowBytes = 1024;
// Shorter rows would be mostly overlap.
constexpr int64_t kMinOverlapsPerRow = 4;
constexpr int64_t kSector = kSectorBytes;
constexpr int64_t kChunk = kChunkBytes;
// A cache line, and also one word from each bank of shared memory.
constexpr int64_t kLineBytes = 128;

constexpr int64_t DivideUp(int64_t value, int64_t by) { return (value + by - 1) / by; }
constexpr int64_t RoundUp(int64_t value, int64_t to) { return DivideUp(value, to) * to; }

// For a pitch modulo a line, the fewest whole chunks to add that spread a warp, which reads one
// word of each row, as evenly over the banks as any number would.
const auto kBankPadding = [] {
  const auto conflicts = [](int64_t pitch) {
    std::array<int, 32> users{};
    for (int64_t lane = 0; lane < 32; ++lane) ++users[lane * pitch % kLineBytes / 4];
    return *std::ranges::max_element(users);
  };
  std::array<std::uint8_t, kLineBytes> padding{};
  for (int64_t pitch = 0; pitch < kLineBytes; ++pitch) {
    for (int64_t more = kChunk; more < kLineBytes; more += kChunk) {
      if (conflicts(pitch + more) < conflicts(pitch + padding[pitch])) padding[pitch] = more;
    }
  }
  return padding;
}();

enum End : std::uint8_t { kTo, kFrom };

struct TileAxis {
  int64_t step() const { return size - overlap; }
  // Where the last tile starts.
  int64_t last() const { return extent - size; }
  int64_t count() const { return DivideUp(last(), step()) + 1; }

  int64_t extent;
  std::array<int64_t, 2> global;  // Strides, by End.
  int64_t size = 1;               // The tile's extent.
  int64_t overlap = 0;            // What it shares with the next tile.
  std::array<int64_t, 2> shared{};
  std::array<bool, 2> within_row{};
};

// What an image takes of shared memory.
struct Footprint {
  int64_t row_bytes;
  int64_t rows = 1;
  int64_t span;
  // The largest power of two, up to a sector, on which all rows start and end.
  int64_t alignment;

  bool aligned() const { return alignment >= kChunk; }
  // The image starts as far into its first chunk as the tile does.
  int64_t buffer_bytes() const { return RoundUp(span, kChunk) + kChunk; }
  int64_t table_bytes() const { return RoundUp(rows * static_cast<int64_t>(sizeof(Row)), kChunk); }
  int64_t bytes() const { return buffer_bytes() + table_bytes(); }
};

class Tiler {
 public:
  Tiler(Pointers pointers, int word_bytes, const server::Axes& axes)
      : word_(word_bytes),
        address_{std::bit_cast<int64_t>(pointers.to), std::bit_cast<int64_t>(pointers.from)} {
    for (const server::Axis& axis : axes) axes_.push_back({axis.extent, {axis.to, axis.from}});
    for (TileAxis& axis : axes_) order_[kTo].push_back(&axis);
    order_[kFrom] = order_[kTo];
    // Growing along a broadcast axis lengthens none of the source's rows.
    std::ranges::sort(order_[kFrom], {}, [](const TileAxis* axis) {
      const int64_t stride = std::abs(axis->global[kFrom]);
      return std::pair(stride == 0, stride);
    });
  }
  Tiler(const Tiler&) = delete;
  Tiler& operator=(const Tiler&) = delete;

  Launch Plan() {
    Grow(1);
    if (LayOut(kTo).alignment < kSector) {
      for (TileAxis& axis : axes_) axis.size = 1;
      Grow(kDestinationWeight);
      OverlapForTrimming();
    }
    const Footprint to = LayOut(kTo);
    const Footprint from = LayOut(kFrom);
    TiledArguments arguments{
        .to = Image(kTo, to, 0), .from = Image(kFrom, from, to.bytes()), .shuffle = Shuffle(to)};
    std::uint32_t tiles = 1;
    for (const TileAxis* axis : TileOrder()) {
      if (axis->count() == 1) continue;
      tiles *= axis->count();
      arguments.radix.Add({Divisor(axis->count()), static_cast<std::uint32_t>(axis->step()),
                           static_cast<std::uint32_t>(axis->last()), axis->overlap > 0,
                           axis->global[kTo], axis->global[kFrom]});
    }
    return {static_cast<int>(word_), tiles, static_cast<std::uint32_t>(to.bytes() + from.bytes()),
            arguments};
  }

 private:
  using Order = absl::InlinedVector<TileAxis*, 8>;

  static int64_t Nearer(const TileAxis& axis) {
    const int64_t from = std::abs(axis.global[kFrom]);
    return from == 0 ? axis.global[kTo] : std::min(axis.global[kTo], from);
  }

  // A somewhat larger size that covers the axis with little overlap, and that keeps tiles on cache
  // lines if the extent allows.
  static int64_t NextSize(const TileAxis& axis) {
    int64_t unit = 1;
    while (axis.extent % (2 * unit) == 0 && unit <= axis.size &&
           unit * Nearer(axis) % kLineBytes != 0) {
      unit *= 2;
    }
    const int64_t wanted = axis.size + DivideUp(axis.size, 8);
    for (int64_t count = axis.extent / wanted; count > 1; --count) {
      const int64_t even = DivideUp(axis.extent, count);
      for (const int64_t size : {RoundUp(even, unit), even}) {
        if (RoundUp(axis.extent, size) - axis.extent <= axis.extent / 10) return size;
      }
    }
    return axis.extent;
  }

  // The innermost axis at `end` that the tile does not cover, if any, and the words up to there.
  std::pair<TileAxis*, int64_t> Frontier(End end) const {
    int64_t words = 1;
    for (TileAxis* axis : order_[end]) {
      words *= axis->size;
      if (axis->size < axis->extent) return {axis, words};
    }
    return {nullptr, words};
  }

  // Tiles that continue each other's rows share cache lines, so they should run close together in
  // time: the two axes along which they do come first, and of those the one with fewer tiles.
  Order TileOrder() const {
    const std::array<const TileAxis*, 2> frontiers{Frontier(kTo).first, Frontier(kFrom).first};
    Order order = order_[kTo];
    std::ranges::sort(order, {}, [&](const TileAxis* axis) {
      const bool continues = axis == frontiers[kTo] || axis == frontiers[kFrom];
      return std::pair(continues ? axis->count() : kMaxWords, axis->global[kTo]);
    });
    return order;
  }

  bool Fits() { return LayOut(kTo).bytes() + LayOut(kFrom).bytes() <= kSharedBytes; }

  // Lengthens whichever end's rows are shorter, for as long as the tile fits.
  void Grow(int64_t destination_weight) {
    std::array<bool, 2> open{true, true};
    while (open[kTo] || open[kFrom]) {
      const bool to_is_shorter =
          Frontier(kTo).second <= Frontier(kFrom).second * destination_weight;
      const End end = open[kTo] && (to_is_shorter || !open[kFrom]) ? kTo : kFrom;
      TileAxis* axis = Frontier(end).first;
      if (axis == nullptr) return;
      const int64_t before = std::exchange(axis->size, NextSize(*axis));
      if (!Fits()) {
        axis->size = before;
        open[end] = false;
      }
    }
  }

  // Makes neighbours along the destination's rows overlap by so much that a boundary between
  // sectors lies in every overlap, if that is little.
  void OverlapForTrimming() {
    const Footprint to = LayOut(kTo);
    TileAxis* axis = Frontier(kTo).first;
    if (axis == nullptr || !axis->within_row[kTo] || to.alignment == kSector ||
        to.row_bytes > kMaxTrimmedRowBytes) {
      return;
    }
    const int64_t unit = to.alignment / std::gcd(to.alignment, axis->global[kTo]);
    const int64_t overlap = RoundUp(DivideUp(kSector - to.alignment, axis->global[kTo]), unit);
    const int64_t before = axis->size;
    if (overlap * kMinOverlapsPerRow > before) return;
    axis->overlap = overlap;
    for (int64_t step = before; step >= before / 2; step -= std::max(unit, before / 16)) {
      const int64_t count = DivideUp(axis->extent - overlap, step);
      axis->size = RoundUp(DivideUp(axis->extent - overlap, count), unit) + overlap;
      if (count > 1 && Fits()) return;
    }
    axis->size = before;
    axis->overlap = 0;
  }

  // Whether a row of `bytes` so far should also span an axis of `stride`.
  bool Continues(End end, int64_t bytes, int64_t stride) const {
    // Fetching small holes costs nothing, as memory is read in sectors.
    if (end == kFrom) return stride <= bytes + kChunk;
    // Rows that are a multiple of half a line would meet in the same banks, unless padded. Ending
    // one early is free between sectors.
    return stride == bytes && (bytes % (kLineBytes / 2) != 0 || address_[kTo] % kSector != 0);
  }

  // Sets the axes' strides in the image of `end`.
  Footprint LayOut(End end) {
    Footprint image{.row_bytes = word_};
    int64_t starts = Corner(end) | Steps(end);  // Has the low bits of all rows' addresses.
    for (TileAxis* axis : order_[end]) {
      const int64_t stride = std::abs(axis->global[end]);
      axis->within_row[end] = axis->size == 1 || stride == 0 ||
                              (image.rows == 1 && Continues(end, image.row_bytes, stride));
      if (axis->within_row[end]) {
        axis->shared[end] = axis->size == 1 ? 0 : axis->global[end];
        image.row_bytes += (axis->size - 1) * stride;
      } else {
        image.rows *= axis->size;
        starts |= stride;
      }
    }
    image.alignment =
        int64_t{1} << std::countr_zero<std::uint64_t>(starts | image.row_bytes | kSector);
    // Whole chunks are fetched, so two rows must not share one.
    const int64_t gap = end == kFrom && !image.aligned() ? kChunk - word_ : 0;
    image.span = image.row_bytes;
    for (TileAxis* axis : order_[end]) {
      if (axis->within_row[end]) continue;
      int64_t pitch = image.span + gap;
      pitch += (std::abs(axis->global[end]) - pitch) & (kChunk - 1);
      pitch += kBankPadding[pitch % kLineBytes];
      axis->shared[end] = axis->global[end] < 0 ? -pitch : pitch;
      image.span += (axis->size - 1) * pitch;
    }
    return image;
  }

  // The lowest address of the first tile.
  int64_t Corner(End end) const {
    int64_t address = address_[end];
    for (const TileAxis& axis : axes_) {
      address += (axis.size - 1) * std::min<int64_t>(axis.global[end], 0);
    }
    return address;
  }

  // Has the low bits of the distances between all tiles.
  int64_t Steps(End end) const {
    int64_t bits = 0;
    for (const TileAxis& axis : axes_) {
      if (axis.last() > 0) {
        bits |= (axis.step() * axis.global[end]) | (axis.last() * axis.global[end]);
      }
    }
    return bits;
  }

  TileImage Image(End end, const Footprint& footprint, int64_t offset) const {
    // From the start of the chunk, or the sector, in which a row may begin.
    const int64_t lead =
        std::max<int64_t>(0, (end == kFrom ? kChunk : kSector) - footprint.alignment);
    const int64_t chunks = end == kFrom
                               ? DivideUp(lead + footprint.row_bytes, kChunk)
                               : RoundUp((lead + footprint.row_bytes) / kChunk, kSector / kChunk);
    TileImage image{.address = static_cast<std::uint64_t>(Corner(end)),
                    .buffer = static_cast<std::uint32_t>(offset),
                    .table = static_cast<std::uint32_t>(offset + footprint.buffer_bytes()),
                    .row_bytes = static_cast<std::uint32_t>(footprint.row_bytes),
                    .rows = static_cast<std::uint32_t>(footprint.rows),
                    .row_chunks = static_cast<std::uint32_t>(chunks),
                    .by_row_chunks = Divisor(std::max<int64_t>(chunks, 1)),
                    .aligned = footprint.aligned()};
    for (const TileAxis* axis : order_[end]) {
      if (axis->within_row[end]) continue;
      image.radix.Add({Divisor(axis->size), static_cast<std::uint32_t>(std::abs(axis->shared[end])),
                       std::abs(axis->global[end])});
    }
    return image;
  }

  // A warp's threads lie along the source's innermost axis, so lines run along another if a long
  // one exists.
  const TileAxis* LineAxis() const {
    const auto merit = [this](const TileAxis* axis) {
      return axis == order_[kFrom].front() ? std::min<int64_t>(axis->size, 8) - 1 : axis->size;
    };
    return *std::ranges::max_element(order_[kTo], {}, merit);
  }

  TileShuffle Shuffle(const Footprint& to) const {
    const TileAxis* inner = order_[kTo].front();
    const bool gathers = word_ <= 4 && to.aligned() && inner != order_[kFrom].front() &&
                         inner->size * word_ % kChunk == 0;
    const TileAxis* line = gathers ? inner : LineAxis();
    const int64_t step_words = gathers ? kChunk / word_ : 1;
    int64_t lines = 1;
    int64_t origin = 0;
    for (const TileAxis& axis : axes_) {
      if (&axis != line) lines *= axis.size;
      origin -= (axis.size - 1) * std::min<int64_t>(axis.shared[kFrom], 0);
    }
    const int64_t steps = line->size / step_words;
    const int64_t spacing = std::clamp<int64_t>(kThreads / lines, 1, steps);
    const auto narrow = [](int64_t value) { return static_cast<std::int32_t>(value); };
    TileShuffle shuffle{.strands = static_cast<std::uint32_t>(lines * spacing),
                        .line_steps = static_cast<std::uint32_t>(steps),
                        .spacing = static_cast<std::uint32_t>(spacing),
                        .to_stride = narrow(spacing * step_words * line->shared[kTo]),
                        .from_stride = narrow(spacing * step_words * line->shared[kFrom]),
                        .from_origin = narrow(origin),
                        .gathers = gathers,
                        .gather_stride = narrow(line->shared[kFrom])};
    for (const TileAxis* axis : order_[kFrom]) {
      const int64_t extent = axis == line ? spacing : axis->size;
      const int64_t words = axis == line ? step_words : 1;
      if (extent == 1) continue;
      shuffle.radix.Add({Divisor(extent), narrow(words * axis->shared[kTo]),
                         narrow(words * axis->shared[kFrom]), axis == line ? 1U : 0U});
    }
    return shuffle;
  }

  const int64_t word_;
  const std::array<int64_t, 2> address_;
  absl::InlinedVector<TileAxis, 8> axes_;
  std::array<Order, 2> order_;  // Innermost first, by End.
};

}  // namespace

Launch TiledLaunch(Pointers pointers, int word_bytes, const server::Axes& axes) {
  return Tiler(pointers, word_bytes, axes).Plan();
}

}  // namespace gpumemd::kernels
