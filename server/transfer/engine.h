#pragma once

#include <memory>

#include "gpumemd/info.h"
#include "server/device/backend.h"
#include "server/memory/pools.h"
#include "server/memory/staging_pool.h"
#include "server/store/bundle_table.h"
#include "server/store/lease_table.h"

namespace gpumemd::server {

inline constexpr Limits kLimits{
    .message_bytes = 4 * kMiB,
    .batch_operations = 16384,
    .batch_download_bytes = 1 * kMiB,
    .queued_operations = Queue::kMaxOperations,
    .bundle_tensors = 1 << 20,
};

// The daemon without its protocol: owns the devices and everything on them. Thread-safe.
class Engine {
 public:
  static absl::StatusOr<std::unique_ptr<Engine>> Create(Backend backend,
                                                        const MemoryLimits& limits);

  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Drains the streams, then releases device memory, pinned memory, events and streams, and the
  // contexts, in that order. No call may be in progress.
  ~Engine();

  // Makes all further calls fail, and ends all leases, which interrupts the calls in progress.
  void Close();
  // An error once the engine is closed or a device is lost.
  absl::Status status() const;

  DaemonInfo GetInfo() const;
  Usage GetUsage() const;

  Executor& executor() { return executor_; }
  const Pools& pools() const { return pools_; }
  // Null without a GPU.
  const std::shared_ptr<StagingPool>& staging() const { return staging_; }
  BundleTable& bundles() { return bundles_; }
  LeaseTable& leases() { return leases_; }

 private:
  Engine(Backend backend, std::shared_ptr<StagingPool> staging, const MemoryLimits& limits);

  // Destroyed from the last to the first, which is the order of shutdown.
  const Backend backend_;
  const std::shared_ptr<StagingPool> staging_;
  const Pools pools_;
  BundleTable bundles_;
  Executor executor_;
  LeaseTable leases_;
};

}  // namespace gpumemd::server
