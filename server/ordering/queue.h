// Ordered, asynchronous work on one device.
//
// Dependencies between queues are resolved on the host: an operation goes to the device only when
// all that it waits for has finished. So the same mechanism orders GPUs against each other and
// against CPUs, and nothing on a device ever waits for something that has yet to be issued.

#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "absl/container/inlined_vector.h"
#include "common/base/executor.h"
#include "server/device/device.h"
#include "server/sync/error_latch.h"
#include "server/sync/wait.h"
#include "server/tenancy/budget.h"
#include "server/tenancy/limits.h"

namespace gpumemd::server {

class Queue;
class Work;

// Refers to an operation that was submitted. Null stands for one that has succeeded.
using Fence = std::shared_ptr<Work>;

enum class Urgency : std::uint8_t {
  kNormal,
  // Somebody will wait for this operation alone, so it gets a device event of its own.
  kAwaited,
  // Nobody waits for it. In a burst the queue's thread issues it, while its submitter takes the
  // next call.
  kBackground,
};

struct Operation {
  // Puts the work on the stream. What it captures is kept until that work has finished. Without
  // it, the operation is a marker, which fails if its queue has a failure to report.
  std::function<absl::Status(Stream&)> issue;
  // Whether `issue` takes long, and so must not run on the submitter's thread.
  bool slow = false;
  Urgency urgency = Urgency::kNormal;
  // These must succeed first.
  absl::InlinedVector<Fence, 2> needs;
  // This must finish first, in whatever way.
  Fence after;
  // Pays for the operation's bookkeeping until it has finished.
  Charge charge;
};

// An operation in its queue. Thread-safe.
class Work {
 public:
  // Whether it has finished. Asks the device if need be.
  bool Poll();
  // Returns when it has finished, in whatever way, or with the interruption.
  absl::Status Wait(Interrupt interrupt);
  // How it ended. Only valid once it has.
  const absl::Status& outcome() const { return outcome_; }
  // Whether waiting for this work makes it needless to wait for `earlier`.
  bool Covers(const Work& earlier) const;

 private:
  friend class Queue;

  // A device event, and the last work that it covers.
  struct Mark {
    std::shared_ptr<Event> event;
    std::uint64_t position;
  };

  std::weak_ptr<Queue> queue_;  // Alive until the work has finished.
  std::uint64_t position_ = 0;
  std::atomic<bool> finished_ = false;
  // Until the work has finished, these are guarded in the same way as Queue::issued_.
  Operation operation_;
  bool issued_ = false;
  Mark mark_;
  absl::Status outcome_;
};

// Waits for a fence and returns its outcome.
absl::Status Await(const Fence& fence, Interrupt interrupt);

// Thread-safe. Keeps itself alive while it has work.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  static constexpr std::size_t kMaxOperations = kLimits.queued_operations;

  // Work that fails after Submit has returned is reported to `failure`.
  Queue(std::unique_ptr<Stream> stream, Executor& executor, std::shared_ptr<ErrorLatch> failure)
      : stream_(std::move(stream)), executor_(executor), failure_(std::move(failure)) {}

  // Never waits for the device. After an error nothing was queued.
  absl::StatusOr<Fence> Submit(Operation operation);

 private:
  friend class Work;

  // All but Pump are called with mutex_ held. While pump_is_issuing_, the pump also calls Issue,
  // MarkIssued and RetireFinished without it.
  bool InBurst() const;
  void EndBurst();
  bool CanIssueAtOnce(const Work& work) const;
  absl::Status Issue(const Operation& operation);
  void AddIssued(Fence work);
  // These two release the lock while they issue. IssueWaitingRun takes up to a burst of work that
  // can be issued at once; IssueNextWaiting takes one operation, and waits for its dependencies.
  void IssueWaitingRun(std::unique_lock<std::mutex>& lock);
  void IssueNextWaiting(std::unique_lock<std::mutex>& lock);
  void RetireFinished();
  void MarkIssued();
  bool Poll(Work& work);
  void Finish(std::uint64_t through_position, const absl::Status& status);
  // Runs on the executor while there is work: issues what had to wait, and lets go of what has
  // finished if no waiter does so first.
  void Pump();

  const std::unique_ptr<Stream> stream_;
  Executor& executor_;
  const std::shared_ptr<ErrorLatch> failure_;

  std::atomic<std::uint64_t> finished_ = 0;  // The position of the last work that has.

  std::mutex mutex_;  // Guards what follows, and stream_ while waiting_ is empty.
  std::condition_variable work_waiting_;
  std::condition_variable work_issued_;
  std::deque<Fence> issued_;   // On the device, not known to have finished.
  std::deque<Fence> waiting_;  // After those; not yet on the device.
  std::uint64_t submitted_ = 0;
  std::uint64_t background_run_ = 0;  // Since other work, a wait or a pause.
  bool pumping_ = false;
  // While this is set, only the pump touches issued_ and the work in it, and needs no lock for
  // that.
  bool pump_is_issuing_ = false;
};

}  // namespace gpumemd::server
