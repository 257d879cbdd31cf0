#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>

#include "absl/functional/function_ref.h"
#include "common/executor.h"
#include "gpumemd/buffer.h"

namespace gpumemd::internal {

// One range of a transfer, as the thread that moves it sees it.
struct Stripe {
  int worker;
  std::uint64_t offset;
  std::uint64_t size;
  // Stopped when the transfer has failed elsewhere or stalled.
  std::stop_token stop;
  // Tells how much of this stripe has moved so far; a retry starts again from 0.
  absl::FunctionRef<void(std::uint64_t)> moved;
};

struct StripePlan {
  std::uint64_t total_bytes;
  std::uint64_t stripe_bytes;
  int workers;
  std::optional<std::chrono::milliseconds> stall_timeout = {};
  // Called after a stall has stopped the stripes.
  std::function<void()> on_stall = {};
  // Ends the transfer with Reason::kCancelled.
  std::stop_token stop = {};
};

// Has up to `plan.workers` threads take stripes in turn. The calling thread reports progress and
// watches for a stall; asked for neither, it is one of the workers. Returns the first failure, when
// no stripe is moving any more.
absl::Status RunStripes(Executor& executor, const StripePlan& plan, const Progress& progress,
                        absl::FunctionRef<absl::Status(const Stripe&)> move);

}  // namespace gpumemd::internal
