// What both servers do for their own process.

#pragma once

#include <csignal>
#include <initializer_list>
#include <string_view>

#include "absl/status/status.h"

namespace gpumemd {

// Blocks `awaited` and returns them, ignores SIGPIPE, and allows as many open files as may be: each
// block is one. Must come before any thread starts, as threads inherit the signal mask.
sigset_t PrepareServerProcess(std::initializer_list<int> awaited);

// How many files the process may have open.
std::size_t OpenFileLimit();

// Tells the service manager of a change, such as "READY=1", if $NOTIFY_SOCKET names one. The
// protocol is that of sd_notify(3).
absl::Status NotifySupervisor(std::string_view state);

}  // namespace gpumemd
