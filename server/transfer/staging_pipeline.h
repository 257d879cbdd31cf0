#pragma once

#include <memory>

#include "server/memory/staging_pool.h"

namespace gpumemd::server {

// A stream of its own for one transfer, outside every queue, that moves bytes between a device and
// staging slots. The device's memory must outlive it. Not thread-safe.
class StagingPipeline {
 public:
  static absl::StatusOr<std::unique_ptr<StagingPipeline>> Open(Device& device);

  explicit StagingPipeline(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}
  StagingPipeline(const StagingPipeline&) = delete;
  StagingPipeline& operator=(const StagingPipeline&) = delete;
  ~StagingPipeline() { Drain().IgnoreError(); }

  // Each starts a copy, and marks the slot as in use until it is done.
  absl::Status Send(StagingPool::Slot& from, BlockAddress to, std::uint64_t size);
  absl::Status Fetch(BlockAddress from, StagingPool::Slot& to, std::uint64_t size);

  // Waits for all copies so far.
  absl::Status Drain();

 private:
  absl::Status Mark(StagingPool::Slot& slot);

  std::unique_ptr<Stream> stream_;
  std::shared_ptr<Event> last_;
};

// One end of a copy.
struct DeviceAddress {
  Device* device;
  BlockAddress address;
};

// Copies between any two places by way of staging slots, and waits. They may overlap.
absl::Status CopyStaged(DeviceAddress to, DeviceAddress from, std::uint64_t size,
                        StagingPool& staging);

// Calls `copy(offset, size)` for steps of at most `step` bytes, in the order that reads each byte
// before an overlapping destination overwrites it.
absl::Status InSteps(BlockAddress to, BlockAddress from, std::uint64_t size, std::uint64_t step,
                     absl::FunctionRef<absl::Status(std::uint64_t, std::uint64_t)> copy);

}  // namespace gpumemd::server
