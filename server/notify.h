#pragma once

#include <string_view>

namespace gpumemd::server {

// Tells the service manager of a change, such as "READY=1", if $NOTIFY_SOCKET names one. The
// protocol is that of sd_notify(3).
void NotifySupervisor(std::string_view state);

}  // namespace gpumemd::server
