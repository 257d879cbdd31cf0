#pragma once

#include "server/tiers/context.h"

namespace gpumemd::server {

// Takes one version of a bundle down the tiers, a step at a time. Each step is committed, so that a
// failure or a crash between two leaves a bundle with one copy more. Not thread-safe.
//
// A step fails with kVersionMismatch if the version has been replaced, and one that drops something
// with kBusy if the bundle has come into use.
class Demotion {
 public:
  using MakeRoom =
      absl::FunctionRef<absl::Status(const std::shared_ptr<BlockPool>&, std::uint64_t)>;

  // The references must outlive this.
  Demotion(const TierContext& context, const BundleTable::Key& key, std::uint64_t version,
           Interrupt interrupt)
      : context_(context), key_(key), version_(version), interrupt_(interrupt) {}

  // Frees its buffers. It goes to host memory if `make_room` can make room there, else to disk.
  absl::Status LeaveDevice(MakeRoom make_room);
  // Frees its buffers, having written it to disk and not to host memory.
  absl::Status LeaveDeviceForDisk();
  // Frees its copy in host memory. Unless it is resident, it goes to disk.
  absl::Status LeaveHost();

 private:
  absl::Status CopyToHost(MakeRoom make_room);
  // Afterwards `verified_` is its disk copy.
  absl::Status CopyToDisk();
  absl::Status DropBuffers();
  // Waits a while until `memory` is freed. Other threads may still hold it through an outdated
  // entry of the table.
  void AwaitRelease(const std::weak_ptr<const void>& memory) const;

  const TierContext& context_;
  const BundleTable::Key& key_;
  const std::uint64_t version_;
  const Interrupt interrupt_;
  const Activity::Clock::time_point start_ = Activity::Clock::now();
  std::shared_ptr<const DiskCopy> verified_;
};

}  // namespace gpumemd::server
