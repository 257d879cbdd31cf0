#include "server/device/device.h"

#include "common/status.h"
#include "server/sync/wait.h"

namespace gpumemd::server {

absl::Status Await(Event& event) {
  absl::StatusOr<bool> done = false;
  RETURN_IF_ERROR(PollUntil(Uninterrupted, [&] { return (done = event.Done()).value_or(true); }));
  return done.status();
}

}  // namespace gpumemd::server
