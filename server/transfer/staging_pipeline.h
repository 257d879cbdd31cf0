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
  absl::Status Send(StagingPool::Slot& from, std::byte* to, std::uint64_t size);
  absl::Status Fetch(const std::byte* from, StagingPool::Slot& to, std::uint64_t size);

  // Waits for all copies so far.
  absl::Status Drain();

 private:
  absl::Status Mark(StagingPool::Slot& slot);

  std::unique_ptr<Stream> stream_;
  std::shared_ptr<Event> last_;
};

}  // namespace gpumemd::server
