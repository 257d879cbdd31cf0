// The cores of the calls about streams and events.

#pragma once

#include <string>
#include <string_view>

#include "server/engine/caller.h"

namespace gpumemd::server {

struct CreatedStream {
  std::string id;
  std::string device;
};

absl::StatusOr<CreatedStream> CreateStream(Caller& caller, std::string_view device);
absl::Status Synchronize(Caller& caller, std::string_view stream);
absl::StatusOr<std::string> RecordEvent(Caller& caller, std::string_view stream);
absl::Status WaitEvent(Caller& caller, std::string_view event, std::string_view stream);
absl::StatusOr<bool> QueryEvent(Caller& caller, std::string_view event, bool wait);

// Waits for the work that is queued in `stream`, and for the zeroing of `view`.
absl::Status AwaitEarlierWork(Caller& caller, const View& view, std::string_view stream);

}  // namespace gpumemd::server
