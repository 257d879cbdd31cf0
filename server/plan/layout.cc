#include "server/plan/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/status.h"

namespace gpumemd::server {
namespace {

// Leaves room to add a few such figures and an address, and for the rounding of a double.
constexpr double kMaxBytes = 0x1p58;
constexpr std::size_t kMaxBoxes = 1024;

absl::Status CheckMode(const Mode& mode) {
  if (mode.extent < 0 || mode.block_size < 0) {
    return Error(Reason::kInvalidArgument,
                 "expected an extent and a block size of 0 or more, found {} and {}", mode.extent,
                 mode.block_size);
  }
  if (mode.shard_count == 0 || (mode.shard_count > 1 && mode.block_size == 0)) {
    return Error(Reason::kInvalidArgument,
                 "expected one shard, or several and a block size; found {} and a block size of {}",
                 mode.shard_count, mode.block_size);
  }
  return absl::OkStatus();
}

// The mode in elements, with blocks only where they matter and zero for strides that are never
// taken. Its extent is positive.
BlockedMode Simplify(const Mode& mode) {
  const std::int64_t size = mode.block_size == 0 ? mode.extent : mode.block_size;
  BlockedMode simple{.extent = mode.extent,
                     .stride = mode.stride,
                     .block_size = std::min(size, mode.extent),
                     .block_stride = mode.block_stride,
                     .shard_count = mode.shard_count};
  if (simple.block_size == 1) simple.stride = 0;
  if ((simple.extent - 1) / simple.block_size < simple.shard_count) simple.block_stride = 0;
  if (simple.shard_count > 1 || simple.plain()) return simple;
  if (simple.block_size == 1) return BlockedMode::Plain(simple.extent, simple.block_stride);
  const bool seamless = static_cast<__int128>(simple.stride) * size == simple.block_stride;
  return seamless ? BlockedMode::Plain(simple.extent, simple.stride) : simple;
}

double Span(const BlockedMode& mode) {
  const auto distance = [](std::int64_t steps, std::int64_t stride) {
    return static_cast<double>(steps) * std::abs(static_cast<double>(stride));
  };
  return distance(mode.block_size - 1, mode.stride) +
         distance((mode.extent - 1) / mode.block_size / mode.shard_count, mode.block_stride);
}

// The indices of `mode` that a cell of the grid holds: its whole blocks, and the short one.
Region PartsOf(const BlockedMode& mode, std::int64_t cell) {
  const std::int64_t shard = cell / mode.cell_stride % mode.shard_count;
  const std::int64_t whole = mode.extent / mode.block_size;
  const std::int64_t rest = mode.extent % mode.block_size;
  Region parts;
  if (shard < whole) {
    Box& blocks = parts.emplace_back();
    blocks.Repeat(mode.block_size, mode.stride);
    blocks.Repeat(((whole - 1 - shard) / mode.shard_count) + 1, mode.block_stride);
  }
  if (rest > 0 && whole % mode.shard_count == shard) {
    parts.emplace_back(mode.OffsetOf(mode.extent - rest)).Repeat(rest, mode.stride);
  }
  return parts;
}

}  // namespace

absl::StatusOr<Layout> Layout::Create(const CopyLayout& layout, std::string_view name,
                                      const Pools& pools, std::uint64_t max_shards) {
  if (!std::has_single_bit(layout.element_bytes) || layout.element_bytes > 16) {
    return Error(Reason::kInvalidArgument,
                 "expected the {}'s elements to have 1, 2, 4, 8 or 16 bytes, found {}", name,
                 layout.element_bytes);
  }
  if (layout.modes.size() > kMaxModes) {
    return Error(Reason::kInvalidArgument, "expected at most {} modes in the {}, found {}",
                 kMaxModes, name, layout.modes.size());
  }
  double shards = layout.replicas;
  for (std::size_t i = 0; i < layout.modes.size(); ++i) {
    if (const absl::Status status = CheckMode(layout.modes[i]); !status.ok()) {
      return Annotate(status, fmt::format("the {}'s mode {}", name, i));
    }
    shards *= layout.modes[i].shard_count;
  }
  if (shards > static_cast<double>(max_shards)) {
    return Error(Reason::kLimitExceeded, "the {} has {} shards, and at most {} are allowed", name,
                 fmt::to_string(shards), max_shards);
  }
  if (shards == 0 || shards != static_cast<double>(layout.devices.size())) {
    return Error(Reason::kInvalidArgument,
                 "expected {} device(s) for the {}, one for each shard, found {}",
                 fmt::to_string(shards), name, layout.devices.size());
  }

  Layout result;
  result.name_ = name;
  result.element_bytes_ = layout.element_bytes;
  result.cells_ = layout.devices.size() / layout.replicas;
  for (const std::string& device : layout.devices) {
    ASSIGN_OR_RETURN(result.devices_.emplace_back(), pools.FindDevice(device));
  }
  if (std::ranges::count(layout.modes, 0, &Mode::extent) > 0) return result;

  double bytes = layout.element_bytes;
  double span = 1;
  for (const Mode& mode : layout.modes) {
    bytes *= static_cast<double>(mode.extent);
    span += Span(result.modes_.emplace_back(Simplify(mode)));
  }
  if (const double most = std::max(bytes, span * layout.element_bytes); most > kMaxBytes) {
    return Error(Reason::kInvalidArgument,
                 "the {} overflows: expected it to span at most 2^58 bytes, found {}", name,
                 fmt::format("{:.3g}", most));
  }
  result.bytes_ = result.element_bytes_;
  auto cell_stride = static_cast<std::int64_t>(result.cells_);
  for (BlockedMode& mode : result.modes_) {
    result.bytes_ *= mode.extent;
    mode.stride *= result.element_bytes_;
    mode.block_stride *= result.element_bytes_;
    mode.cell_stride = cell_stride /= mode.shard_count;
  }
  return result;
}

std::optional<Layout::Bounds> Layout::BoundsOf(std::size_t shard) const {
  if (bytes_ == 0) return std::nullopt;
  Bounds bounds{0, element_bytes_};
  for (const BlockedMode& mode : modes_) {
    const Region parts = PartsOf(mode, static_cast<std::int64_t>(shard));
    if (parts.empty()) return std::nullopt;
    bounds.begin += std::min(parts.front().first(), parts.back().first());
    bounds.end += std::max(parts.front().last(), parts.back().last());
  }
  return bounds;
}

Region Layout::RegionOf(std::size_t shard, std::int64_t origin) const {
  Region region{Box(origin)};
  region.front().Repeat(element_bytes_, 1);
  for (const BlockedMode& mode : modes_) {
    Region product;
    for (const Box& part : PartsOf(mode, static_cast<std::int64_t>(shard))) {
      for (const Box& box : region) product.push_back(box + part);
    }
    if (product.size() > kMaxBoxes) return {};
    region = std::move(product);
  }
  return region;
}

}  // namespace gpumemd::server
