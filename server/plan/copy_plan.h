#pragma once

#include <memory>
#include <mutex>
#include <span>

#include "server/memory/staging_pool.h"
#include "server/plan/placement.h"
#include "server/plan/schedule.h"

namespace gpumemd::server {

// Turns a schedule and the memory of its shards into an operation for a queue. Thread-safe.
class CopyPlan : public std::enable_shared_from_this<CopyPlan> {
 public:
  // Gives `size` bytes on a device, or pinned on the host if that is null.
  using Allocate = absl::FunctionRef<absl::StatusOr<View>(std::uint64_t size, Device* device)>;

  // `charge` is for the schedule. `staging` is null on a host without GPUs.
  CopyPlan(Schedule schedule, Charge charge, std::shared_ptr<StagingPool> staging);

  const Schedule& schedule() const { return schedule_; }
  CopyPlanInfo Describe() const;

  // Checks where the shards lie, and sets the workspace aside. There are as many of them as the
  // layouts have. The operation is for a queue of the schedule's first device.
  absl::StatusOr<Operation> Prepare(std::span<const ShardView> to, std::span<const ShardView> from,
                                    Allocate allocate) const;

 private:
  struct Workspace;
  class Run;

  absl::StatusOr<std::shared_ptr<Workspace>> TakeWorkspace(Allocate allocate) const;

  const Schedule schedule_;
  const Charge charge_;
  const std::shared_ptr<StagingPool> staging_;
  // Whether the queue's own stream can do it all, in so few steps that issuing them is quick.
  const bool is_simple_;

  mutable std::mutex mutex_;  // Guards what follows.
  // The plan's unfinished runs share one, however many they are.
  mutable std::weak_ptr<Workspace> workspace_;
};

}  // namespace gpumemd::server
