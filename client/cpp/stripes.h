#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <stop_token>

#include "absl/functional/function_ref.h"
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
  std::chrono::milliseconds stall_timeout = std::chrono::milliseconds::max();
  // Called after a stall has stopped the stripes.
  std::function<void()> on_stall = {};
  // Ends the transfer with Reason::kCancelled.
  std::stop_token stop = {};
};

// Has up to `plan.workers` threads take stripes in turn, while the calling thread reports progress
// and watches for a stall. Returns the first failure, when all threads have ended.
absl::Status RunStripes(const StripePlan& plan, const Progress& progress,
                        absl::FunctionRef<absl::Status(const Stripe&)> move);

}  // namespace gpumemd::internal
