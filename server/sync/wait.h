// Waiting that a caller can interrupt.

#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace gpumemd::server {

// Asked now and then during a wait, with no lock held. An error ends the wait and is its result.
using Interrupt = absl::FunctionRef<absl::Status()>;

inline absl::Status Uninterrupted() { return absl::OkStatus(); }

// Waits on `changed` until `ready`, which is called with `lock` held.
absl::Status WaitUntil(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                       Interrupt interrupt, absl::FunctionRef<bool()> ready);

absl::Status Sleep(std::chrono::milliseconds time, Interrupt interrupt);

// Calls `ready` until it is true: back to back at first, then with pauses that stay small beside
// the time already waited. The driver's own waits can be neither interrupted nor made this prompt
// without spinning throughout.
absl::Status PollUntil(Interrupt interrupt, absl::FunctionRef<bool()> ready);

}  // namespace gpumemd::server
