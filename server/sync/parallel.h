#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "server/sync/wait.h"

namespace gpumemd::server {

// Calls `step(worker, index, stop)` once for each index below `count`, about in order, from
// `workers` threads. Meanwhile the caller's thread asks `interrupt`. After the first error, from
// either, no further step begins and `stop` returns it. Returns when all threads have ended.
absl::Status InParallel(int workers, std::uint64_t count,
                        absl::FunctionRef<absl::Status(int, std::uint64_t, Interrupt)> step,
                        Interrupt interrupt);

}  // namespace gpumemd::server
