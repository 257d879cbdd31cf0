#include "server/ordering/queue.h"

#include <algorithm>

#include "common/base/spinner.h"
#include "common/status.h"
#include "server/log/log.h"

namespace gpumemd::server {
namespace {

// Stays below the depth at which the driver blocks whoever launches more, which is about 1,000. An
// operation and its event can be four launches.
constexpr std::size_t kMaxIssued = 192;

// This many background operations in a row are a burst. The pump then issues them in runs of this
// length, or whatever has gathered within kGatherTime, as waking it for each would cost more than
// issuing it.
constexpr std::size_t kBurst = 32;
constexpr std::chrono::microseconds kGatherTime(50);

// How long finished work may go unnoticed when nobody waits for it. Looking sooner would cost a
// device event for each of a run of small operations.
constexpr std::chrono::milliseconds kRetireDelay(1);

// Whether its end must be known apart from that of later work.
bool NeedsEvent(const Operation& operation) {
  return !operation.issue || operation.urgency == Urgency::kAwaited;
}

}  // namespace

bool Work::Poll() {
  const auto queue = finished_ ? nullptr : queue_.lock();
  if (!queue) return finished_;
  const auto lock = LockBriefly(queue->mutex_);
  return queue->pump_is_issuing_ ? finished_.load() : queue->Poll(*this);
}

absl::Status Work::Wait(Interrupt interrupt) {
  if (const auto queue = finished_ ? nullptr : queue_.lock()) {
    auto lock = LockBriefly(queue->mutex_);
    queue->EndBurst();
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

  const auto lock = LockBriefly(mutex_);
  work->position_ = submitted_ + 1;
  if (work->operation_.urgency != Urgency::kBackground) {
    EndBurst();
  } else {
    ++background_run_;
  }
  if (waiting_.empty() && !InBurst() && CanIssueAtOnce(*work)) {
    RETURN_IF_ERROR(Issue(work->operation_));
    AddIssued(work);
  } else if (submitted_ - finished_ < kMaxOperations) {
    waiting_.push_back(work);
    if (background_run_ <= kBurst) work_waiting_.notify_one();
  } else {
    return Error(Reason::kLimitExceeded, "the stream already has {} unfinished operations",
                 kMaxOperations);
  }
  ++submitted_;
  if (std::exchange(pumping_, true)) return work;
  const absl::Status started = executor_.Run([self = shared_from_this()] { self->Pump(); });
  if (!started.ok()) Log(Level::kWarning, "queued work is held up: {}", MessageOf(started));
  return work;
}

bool Queue::InBurst() const { return background_run_ >= kBurst; }

void Queue::EndBurst() {
  if (InBurst()) work_waiting_.notify_one();
  background_run_ = 0;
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
  if (!work->operation_.issue) work->outcome_.Update(failure_->status());
  const bool needs_event = NeedsEvent(work->operation_);
  issued_.push_back(std::move(work));
  if (needs_event) MarkIssued();
}

void Queue::IssueWaitingRun(std::unique_lock<std::mutex>& lock) {
  absl::InlinedVector<Work*, kBurst> run;
  for (const Fence& work : waiting_) {
    if (run.size() == kBurst || !CanIssueAtOnce(*work)) break;
    run.push_back(work.get());
    if (NeedsEvent(work->operation_)) break;
  }
  // The work stays in waiting_ meanwhile, which keeps submitters off the stream.
  pump_is_issuing_ = true;
  lock.unlock();
  // With an event after each run, a wait for room never has to let the device run dry.
  if (!issued_.empty() && !issued_.back()->mark_.event) MarkIssued();
  RetireFinished();
  for (Work* work : run) {
    work->outcome_ = Issue(work->operation_);
    failure_->Update(work->outcome_);
  }
  lock = LockBriefly(mutex_);
  pump_is_issuing_ = false;
  for (std::size_t i = 0; i < run.size(); ++i, waiting_.pop_front()) {
    AddIssued(std::move(waiting_.front()));
  }
  work_issued_.notify_all();
}

void Queue::IssueNextWaiting(std::unique_lock<std::mutex>& lock) {
  const Fence work = waiting_.front();
  const Operation& operation = work->operation_;
  absl::Status status;
  if (executor_.stopping()) {
    status = Error(Reason::kShuttingDown, "the daemon stopped before the work began");
  } else {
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

void Queue::RetireFinished() {
  while (!issued_.empty() && Poll(*Fence(issued_.front()))) {
  }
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
    finished_ = work.position_;
    work.finished_ = true;
  }
}

void Queue::Pump() {
  std::unique_lock lock(mutex_);
  // The pump keeps running while work keeps coming, as restarting it takes longer than a small
  // copy.
  for (std::uint64_t seen = 0; !waiting_.empty() || !issued_.empty() || seen != submitted_;) {
    seen = submitted_;
    if (InBurst()) {
      work_waiting_.wait_for(lock, kGatherTime,
                             [this] { return waiting_.size() >= kBurst || !InBurst(); });
    } else {
      work_waiting_.wait_for(lock, kRetireDelay, [this] { return !waiting_.empty(); });
    }
    if (waiting_.empty()) {
      background_run_ = 0;
      RetireFinished();
    } else if (!executor_.stopping() && CanIssueAtOnce(*waiting_.front())) {
      IssueWaitingRun(lock);
    } else if (issued_.empty()) {
      // Nothing is left on the device during a slow issue: nobody could record an event for it.
      IssueNextWaiting(lock);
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
