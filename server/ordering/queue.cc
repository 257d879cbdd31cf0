#include "server/ordering/queue.h"

#include <algorithm>

#include "common/status.h"
#include "server/log/log.h"

namespace gpumemd::server {
namespace {

// Stays below the depth at which the driver blocks whoever launches more.
constexpr std::size_t kMaxIssued = 512;

// How long finished work may go unnoticed when nobody waits for it. Looking sooner would cost a
// device event for each of a run of small operations.
constexpr std::chrono::milliseconds kRetireDelay(1);

}  // namespace

bool Work::Poll() {
  const auto queue = finished_ ? nullptr : queue_.lock();
  if (!queue) return finished_;
  const std::lock_guard lock(queue->mutex_);
  return queue->Poll(*this);
}

absl::Status Work::Wait(Interrupt interrupt) {
  if (const auto queue = finished_ ? nullptr : queue_.lock()) {
    std::unique_lock lock(queue->mutex_);
    RETURN_IF_ERROR(WaitUntil(queue->work_issued_, lock, interrupt, [this] { return issued_; }));
  }
  return PollUntil(interrupt, [this] { return Poll(); });
}

bool Work::Covers(const Work& earlier) const {
  const bool same_queue =
      !queue_.owner_before(earlier.queue_) && !earlier.queue_.owner_before(queue_);
  return same_queue || earlier.finished_;
}

absl::Status Await(const Fence& fence, Interrupt interrupt) {
  if (!fence) return absl::OkStatus();
  RETURN_IF_ERROR(fence->Wait(interrupt));
  return fence->outcome();
}

absl::StatusOr<Fence> Queue::Submit(Operation operation) {
  auto work = std::make_shared<Work>();
  work->queue_ = weak_from_this();
  work->operation_ = std::move(operation);

  const std::lock_guard lock(mutex_);
  work->position_ = ++submitted_;
  if (waiting_.empty() && CanIssueAtOnce(*work)) {
    RETURN_IF_ERROR(Issue(work->operation_));
    AddIssued(work);
  } else if (waiting_.size() + issued_.size() < kMaxOperations) {
    waiting_.push_back(work);
    work_waiting_.notify_one();
  } else {
    return Error(Reason::kLimitExceeded, "the stream already has {} unfinished operations",
                 kMaxOperations);
  }
  if (std::exchange(pumping_, true)) return work;
  const absl::Status started = executor_.Run([self = shared_from_this()] { self->Pump(); });
  if (!started.ok()) Log(Level::kWarning, "queued work is held up: {}", MessageOf(started));
  return work;
}

bool Queue::CanIssueAtOnce(const Work& work) const {
  const auto covered = [&work](const Fence& fence) { return !fence || work.Covers(*fence); };
  const Operation& operation = work.operation_;
  return !operation.slow && issued_.size() < kMaxIssued && covered(operation.after) &&
         std::ranges::all_of(operation.needs, covered);
}

absl::Status Queue::Issue(const Operation& operation) {
  for (const Fence& need : operation.needs) {
    if (need) RETURN_IF_ERROR(need->outcome_);
  }
  return operation.issue ? operation.issue(*stream_) : absl::OkStatus();
}

void Queue::AddIssued(Fence work) {
  work->issued_ = true;
  const bool is_marker = !work->operation_.issue;
  if (is_marker) work->outcome_.Update(failure_->status());
  issued_.push_back(std::move(work));
  if (is_marker) MarkIssued();
}

void Queue::IssueNextWaiting(std::unique_lock<std::mutex>& lock) {
  const Fence work = waiting_.front();
  const Operation& operation = work->operation_;
  absl::Status status;
  if (executor_.stopping()) {
    status = Error(Reason::kShuttingDown, "the daemon stopped before the work began");
  } else if (CanIssueAtOnce(*work)) {
    status = Issue(operation);
  } else {
    // The work stays in waiting_ meanwhile, which keeps others off the stream.
    lock.unlock();
    Await(operation.after, Uninterrupted).IgnoreError();
    for (const Fence& need : operation.needs) Await(need, Uninterrupted).IgnoreError();
    status = Issue(operation);
    lock.lock();
  }
  work->outcome_ = status;
  failure_->Update(status);
  waiting_.pop_front();
  AddIssued(work);
  work_issued_.notify_all();
}

void Queue::MarkIssued() {
  const std::uint64_t position = issued_.back()->position_;
  auto event = stream_->Record();
  if (!event.ok()) {
    Finish(position, event.status());
    return;
  }
  for (auto work = issued_.rbegin(); work != issued_.rend() && !(*work)->mark_.event; ++work) {
    (*work)->mark_ = {*event, position};
  }
}

bool Queue::Poll(Work& work) {
  if (work.issued_ && !work.finished_ && !work.mark_.event) MarkIssued();
  if (work.mark_.event) {
    const absl::StatusOr<bool> done = work.mark_.event->Done();
    if (done.value_or(true)) Finish(work.mark_.position, done.status());
  }
  return work.finished_;
}

void Queue::Finish(std::uint64_t through_position, const absl::Status& status) {
  failure_->Update(status);
  for (; !issued_.empty() && issued_.front()->position_ <= through_position; issued_.pop_front()) {
    Work& work = *issued_.front();
    work.outcome_.Update(status);
    work.operation_ = {};
    work.mark_ = {};
    work.finished_ = true;
  }
}

void Queue::Pump() {
  std::unique_lock lock(mutex_);
  while (!waiting_.empty() || !issued_.empty()) {
    work_waiting_.wait_for(lock, kRetireDelay, [this] { return !waiting_.empty(); });
    // Nothing is left on the device during a slow issue: nobody could record an event for it.
    if (!waiting_.empty() && (issued_.empty() || CanIssueAtOnce(*waiting_.front()))) {
      IssueNextWaiting(lock);
    } else if (waiting_.empty()) {
      while (!issued_.empty() && Poll(*Fence(issued_.front()))) {
      }
    } else {
      const Fence oldest = issued_.front();
      lock.unlock();
      oldest->Wait(Uninterrupted).IgnoreError();
      lock.lock();
    }
  }
  pumping_ = false;
}

}  // namespace gpumemd::server
