#pragma once

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/plan/layout.h"
#include "server/plan/pieces.h"
#include "server/plan/relay.h"

namespace gpumemd::server {

// All that follows from a copy's two layouts alone: that they fit each other, the pieces, who reads
// which replica, and the workspace. Immutable.
class Schedule {
 public:
  // Of a run, or of each pass of a relayed run.
  static constexpr std::int64_t kMaxPieces = 1 << 16;

  static absl::StatusOr<Schedule> Create(const CopySpec& spec, const Pools& pools,
                                         std::uint64_t max_shards);

  const Layout& destination() const { return to_; }
  const Layout& source() const { return from_; }
  // The distinct ones, the destination's first.
  const std::vector<Device*>& devices() const { return devices_; }

  // There is one of these two, unless the tensor is empty.
  const std::optional<Pieces>& pieces() const { return pieces_; }
  const std::optional<Relay>& relay() const { return relay_; }
  Device& relay_device() const { return *devices_.front(); }
  // The shard from which `reader` takes a cell of the source: the nearest replica.
  std::size_t SourceShard(Device& reader, std::int64_t cell) const {
    return source_shards_.at(&reader)[cell];
  }

  // The most that crosses between devices at a time; 0 if all that exchange bytes are peers.
  std::int64_t part_bytes() const { return part_bytes_; }
  // The GPUs that send or receive such parts.
  const std::vector<Device*>& crossing_gpus() const { return crossing_gpus_; }
  // Each device that reads a peer's memory, with that peer.
  const std::vector<std::pair<Device*, Device*>>& peer_reads() const { return peer_reads_; }

  // About what it takes of the heap.
  std::uint64_t BookkeepingBytes() const;

 private:
  Schedule(Layout to, Layout from);

  absl::Status Cut(const std::vector<BlockedMode>& paired_from);
  void ChooseReplicas();
  void ChooseRoutes();

  Layout to_;
  Layout from_;
  std::vector<Device*> devices_;
  std::optional<Pieces> pieces_;
  std::optional<Relay> relay_;
  absl::flat_hash_map<Device*, std::vector<std::size_t>> source_shards_;
  std::int64_t part_bytes_ = 0;
  std::vector<Device*> crossing_gpus_;
  std::vector<std::pair<Device*, Device*>> peer_reads_;
};

}  // namespace gpumemd::server
