#include "server/plan/schedule.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/status.h"
#include "server/plan/mover.h"

namespace gpumemd::server {
namespace {

// A relay moves each byte twice, so it must save many pieces to be worth it.
constexpr double kFewPieces = 256;
constexpr double kRelayPenalty = 4;

template <typename T>
void AddOnce(std::vector<T>& items, const T& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

absl::Status CheckLabels(std::string_view name, const CopyLayout& layout,
                         const std::vector<std::int32_t>& labels) {
  if (labels.size() != layout.modes.size()) {
    return Error(Reason::kInvalidArgument,
                 "expected {} label(s) for the {}, one for each mode, found {}",
                 layout.modes.size(), name, labels.size());
  }
  for (const std::int32_t label : labels) {
    if (const auto count = std::ranges::count(labels, label); count > 1) {
      return Error(Reason::kInvalidArgument, "expected the {}'s label {} once, found it {} times",
                   name, label, count);
    }
  }
  return absl::OkStatus();
}

// For each of the destination's modes, the index of the source's.
absl::StatusOr<std::vector<std::size_t>> PairModes(const CopySpec& spec) {
  const CopyLayout& to = spec.destination;
  const CopyLayout& from = spec.source;
  RETURN_IF_ERROR(CheckLabels("destination", to, spec.destination_labels));
  RETURN_IF_ERROR(CheckLabels("source", from, spec.source_labels));
  if (to.element_bytes != from.element_bytes) {
    return Error(
        Reason::kInvalidArgument,
        "expected the source's elements to have {} byte(s) like the destination's, found {}",
        to.element_bytes, from.element_bytes);
  }
  if (to.modes.size() != from.modes.size()) {
    return Error(Reason::kInvalidArgument,
                 "expected the source to have {} mode(s) like the destination, found {}",
                 to.modes.size(), from.modes.size());
  }
  std::vector<std::size_t> partners;
  for (const Mode& mode : to.modes) {
    const std::int32_t label = spec.destination_labels[partners.size()];
    const std::size_t partner =
        std::ranges::find(spec.source_labels, label) - spec.source_labels.begin();
    if (partner == from.modes.size()) {
      return Error(Reason::kInvalidArgument,
                   "expected the destination's label {} among the source's, found only {}", label,
                   absl::StrJoin(spec.source_labels, ", "));
    }
    if (mode.extent != from.modes[partner].extent) {
      return Error(Reason::kInvalidArgument,
                   "expected the source's mode with label {} to have the destination's extent {}, "
                   "found {}",
                   label, mode.extent, from.modes[partner].extent);
    }
    partners.push_back(partner);
  }
  return partners;
}

// The first shard has a place for every index that another has.
absl::Status CheckDistinctPlaces(const Layout& to) {
  const Overlap found = OverlapSearch().Within(to.RegionOf(0, 0));
  if (found == Overlap::kNo) return absl::OkStatus();
  if (found == Overlap::kYes) {
    return Error(Reason::kInvalidArgument,
                 "the destination overlaps itself: expected a place for each element, found "
                 "strides that give two the same");
  }
  return Error(Reason::kUnsupported,
               "cannot tell whether the destination overlaps itself, as its modes interleave too "
               "intricately; copy it in parts");
}

}  // namespace

absl::StatusOr<Schedule> Schedule::Create(const CopySpec& spec, const Pools& pools,
                                          std::uint64_t max_shards) {
  ASSIGN_OR_RETURN(Layout to, Layout::Create(spec.destination, "destination", pools, max_shards));
  ASSIGN_OR_RETURN(Layout from, Layout::Create(spec.source, "source", pools, max_shards));
  ASSIGN_OR_RETURN(const auto partners, PairModes(spec));
  Schedule schedule(std::move(to), std::move(from));
  if (schedule.to_.bytes() == 0) return schedule;

  for (const Device* device : schedule.devices_) RETURN_IF_ERROR(device->CanCopyStrided());
  std::vector<BlockedMode> paired_from;
  paired_from.reserve(partners.size());
  for (const std::size_t partner : partners) paired_from.push_back(schedule.from_.modes()[partner]);
  RETURN_IF_ERROR(schedule.Cut(paired_from));
  RETURN_IF_ERROR(CheckDistinctPlaces(schedule.to_));
  schedule.ChooseReplicas();
  schedule.ChooseRoutes();
  return schedule;
}

Schedule::Schedule(Layout to, Layout from) : to_(std::move(to)), from_(std::move(from)) {
  for (Device* device : to_.devices()) AddOnce(devices_, device);
  for (Device* device : from_.devices()) AddOnce(devices_, device);
}

std::uint64_t Schedule::BookkeepingBytes() const {
  const std::uint64_t modes = to_.modes().size() + from_.modes().size();
  const std::uint64_t entries =
      to_.devices().size() + from_.devices().size() + (source_shards_.size() * from_.cells());
  // A relay has its own copies of the modes, and vectors have room to spare.
  return sizeof(Schedule) + (4 * sizeof(BlockedMode) * modes) + (2 * sizeof(void*) * entries) +
         (pieces_ ? pieces_->BookkeepingBytes() : 0);
}

absl::Status Schedule::Cut(const std::vector<BlockedMode>& paired_from) {
  const std::int64_t per_replica = kMaxPieces / static_cast<std::int64_t>(to_.replicas());
  auto limit = static_cast<double>(per_replica);
  Relay relay(to_.modes(), paired_from, to_.element_bytes());
  const bool can_relay = relay.pieces_per_pass() <= limit;
  if (can_relay) {
    const double relayed = relay.passes() * relay.pieces_per_pass();
    limit = std::min(limit, std::max(kFewPieces, kRelayPenalty * relayed));
  }
  std::vector<Window> whole;
  for (const BlockedMode& mode : to_.modes()) whole.push_back({0, mode.extent});
  pieces_ = Pieces::Cut(to_.modes(), paired_from, whole, static_cast<std::int64_t>(limit));
  if (pieces_) return absl::OkStatus();
  if (!can_relay) {
    return Error(
        Reason::kLimitExceeded,
        "the shards and short blocks cut the copy into {} pieces, and at most {} are allowed",
        fmt::format("{}", relay.pieces_per_pass() * static_cast<double>(to_.replicas())),
        kMaxPieces);
  }
  relay_ = std::move(relay);
  return absl::OkStatus();
}

void Schedule::ChooseReplicas() {
  for (Device* reader : devices_) {
    absl::flat_hash_map<Device*, int> distances;
    for (Device* holder : devices_) {
      // From another GPU that is no peer, the bytes cross the bus twice.
      const int far = holder->is_cpu() ? 2 : 3;
      distances[holder] = holder == reader ? 0 : reader->IsPeer(*holder) ? 1 : far;
    }
    std::vector<std::size_t>& nearest = source_shards_[reader];
    const std::vector<Device*>& holders = from_.devices();
    for (std::size_t shard = 0; shard < holders.size(); ++shard) {
      if (shard < from_.cells()) nearest.push_back(shard);
      std::size_t& best = nearest[shard % from_.cells()];
      if (distances[holders[shard]] < distances[holders[best]]) best = shard;
    }
  }
}

void Schedule::ChooseRoutes() {
  // The largest piece that each device takes from each other.
  absl::flat_hash_map<std::pair<Device*, Device*>, std::int64_t> routes;
  const auto add = [&](Device* to, Device* from, std::int64_t bytes) {
    std::int64_t& largest = routes[{to, from}];
    largest = std::max(largest, bytes);
  };
  const auto holder = [this](Device& reader, std::int64_t cell) {
    return from_.devices()[SourceShard(reader, cell)];
  };
  if (relay_) {
    Device& middle = relay_device();
    for (Device* device : to_.devices()) add(device, &middle, relay_->buffer_bytes());
    for (std::int64_t cell = 0; std::cmp_less(cell, from_.cells()); ++cell) {
      add(&middle, holder(middle, cell), relay_->buffer_bytes());
    }
  } else {
    const auto route = [&](const Piece& piece) {
      std::int64_t bytes = to_.element_bytes();
      for (const Axis& axis : piece.axes) bytes *= axis.extent;
      for (std::size_t i = piece.to.cell; i < to_.devices().size(); i += to_.cells()) {
        add(to_.devices()[i], holder(*to_.devices()[i], piece.from.cell), bytes);
      }
      return absl::OkStatus();
    };
    pieces_->ForEach(route).IgnoreError();
  }
  for (const auto& [ends, bytes] : routes) {
    if (ends.first->IsPeer(*ends.second)) {
      if (ends.first != ends.second) peer_reads_.push_back(ends);
      continue;
    }
    part_bytes_ = std::clamp(bytes, part_bytes_, Mover::kMaxPartBytes);
    for (Device* end : {ends.first, ends.second}) {
      if (!end->is_cpu()) AddOnce(crossing_gpus_, end);
    }
  }
}

}  // namespace gpumemd::server
