#include "server/catalogue/activity.h"

#include "common/status.h"

namespace gpumemd::server {

Activity::Guard Activity::Pin() {
  const std::lock_guard lock(demotion_mutex_);
  return Counting(pins_);
}

absl::Status Activity::UnlessPinned(absl::FunctionRef<absl::Status()> demote) {
  const std::lock_guard lock(demotion_mutex_);
  return pinned() ? absl::Status(Error(Reason::kBusy, "it is being opened or moved")) : demote();
}

absl::StatusOr<Activity::Guard> Activity::BeginWake(Interrupt interrupt) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(WaitUntil(wake_ended_, lock, interrupt, [this] { return !waking_; }));
  waking_ = true;
  return Guard(this, [self = shared_from_this()](void*) {
    const std::lock_guard lock(self->mutex_);
    self->waking_ = false;
    self->wake_ended_.notify_all();
  });
}

Activity::Guard Activity::Counting(std::atomic<int>& count) {
  ++count;
  return {this, [self = shared_from_this(), &count](void*) { --count; }};
}

}  // namespace gpumemd::server
