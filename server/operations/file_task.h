#pragma once

#include <functional>

#include "server/engine/caller.h"

namespace gpumemd::server {

// Runs work on files on another thread, and waits for it. A read from a disk that hangs cannot be
// interrupted, so when `interrupt` fails, the task is left to end by itself: it must own all that
// it uses, and its argument then fails too. A tenant may leave only so many behind.
absl::Status RunFileTask(Caller& caller, std::function<absl::Status(Interrupt)> task,
                         Interrupt interrupt);

}  // namespace gpumemd::server
