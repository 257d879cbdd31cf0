#pragma once

#include <memory>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "server/ordering/queue.h"

namespace gpumemd::server {

// Operations that take effect in the order of their submission, on whatever devices. Each of a
// client's streams is one, and so are a lease's default streams together. Thread-safe. Work
// outlives its timeline.
class Timeline {
 public:
  // Markers go to `home` until other work has been submitted. Unfinished work is charged to
  // `budget`.
  Timeline(Device& home, Executor& executor, std::shared_ptr<Budget> budget)
      : executor_(executor), budget_(std::move(budget)), last_device_(&home) {}

  absl::StatusOr<Fence> Submit(Device& device, Operation operation);
  // A point after all work so far, and after `need`, which later work then follows as well.
  absl::StatusOr<Fence> Mark(Fence need = nullptr);

  // The first failure of finished work that Synchronize has not yet reported.
  absl::Status failure() const { return failure_->status(); }
  // Waits for all work so far, and returns failure().
  absl::Status Wait(Interrupt interrupt);
  // Waits for all work so far, and returns failure(), which it then clears.
  absl::Status Synchronize(Interrupt interrupt);
  // Whether all work has finished.
  bool Idle();
  // Whether it is idle, and has no failure to report.
  bool Settled() { return Idle() && failure().ok(); }

 private:
  absl::StatusOr<Fence> SubmitLocked(Device& device, Operation operation);
  Fence last();

  Executor& executor_;
  const std::shared_ptr<Budget> budget_;
  const std::shared_ptr<ErrorLatch> failure_ = std::make_shared<ErrorLatch>();

  std::mutex mutex_;  // Guards what follows.
  absl::flat_hash_map<Device*, std::shared_ptr<Queue>> queues_;
  Device* last_device_;
  Fence last_;
};

}  // namespace gpumemd::server
