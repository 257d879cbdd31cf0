#include "server/catalogue/activity.h"

#include "common/status.h"

namespace gpumemd::server {

Activity::Guard Activity::Pin() {
  const std::lock_guard lock(demotion_mutex_);
  return ScopedIncrement(pins_);
}

absl::Status Activity::UnlessPinned(absl::FunctionRef<absl::Status()> demote) {
  const std::lock_guard lock(demotion_mutex_);
  return pinned() ? absl::Status(Error(Reason::kBusy, "it is being opened or moved")) : demote();
}

Activity::Guard Activity::TryBeginWake() {
  if (waking_.exchange(true)) return nullptr;
  return {this, [self = shared_from_this()](void*) { self->waking_ = false; }};
}

Activity::Guard Activity::ScopedIncrement(std::atomic<int>& count) {
  ++count;
  return {this, [self = shared_from_this(), &count](void*) { --count; }};
}

}  // namespace gpumemd::server
