#pragma once

#include <array>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "server/device/device.h"
#include "server/transfer/staging_pipeline.h"

namespace gpumemd::server {

// Runs strided copies between any two devices, on streams of its own.
//
// Between devices that are not peers, a copy goes in parts: each is packed where it is, crosses
// through pinned memory, and is unpacked while the next is being packed. A step that would only
// repeat the bytes is left out. Not thread-safe.
class Mover {
 public:
  static constexpr std::int64_t kMaxPartBytes = 8 * kMiB;
  static constexpr int kSlots = 2;

  struct Buffers {
    std::int64_t part_bytes = 0;
    // Pinned, for kSlots parts.
    DeviceAddress host;
    // For one part, on each GPU that sends or receives parts.
    absl::flat_hash_map<Device*, BlockAddress> gpus;
    // For a GPU that cannot reach `host`.
    std::shared_ptr<StagingPool> staging;
  };

  // `buffers`, and the memory of all copies, must outlive it.
  explicit Mover(const Buffers& buffers) : buffers_(buffers) {}
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  ~Mover() { DrainStreams().IgnoreError(); }

  // Starts a copy. If the devices are peers, the destination's must have Reached the source.
  absl::Status Start(const StridedCopy& copy, Device& to, Device& from);
  // Completes all copies so far.
  absl::Status Finish();

 private:
  // A part that is on its way to the host.
  struct Crossing {
    Device* device;
    BlockAddress to;
    BlockAddress host;
    Axes axes;
    int slot;
  };

  absl::StatusOr<Stream*> StreamOn(Device& device);
  absl::Status Send(const StridedCopy& part, Device& to, Device& from);
  absl::Status Receive(const Crossing& crossing);
  // Between a GPU and the host, after the GPU's earlier copies.
  absl::Status Cross(Device& gpu, BlockAddress to, BlockAddress from, std::uint64_t size);
  absl::Status AwaitSlot(int slot);
  absl::Status DrainStreams();

  const Buffers& buffers_;
  absl::flat_hash_map<Device*, std::unique_ptr<Stream>> streams_;
  std::array<std::shared_ptr<Event>, kSlots> slot_busy_until_;
  std::optional<Crossing> crossing_;
};

}  // namespace gpumemd::server
