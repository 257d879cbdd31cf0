// Moving a long range as stripes, on several threads.

#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <stop_token>

#include "client/core/transfer.h"
#include "common/base/executor.h"

namespace gpumemd::internal {

// One range of a transfer, as the thread that moves it sees it.
struct Stripe {
  int worker;
  std::uint64_t offset;
  std::uint64_t size;
  // Stopped when the transfer has failed elsewhere, has stalled, or was ended by its monitor.
  std::stop_token stop;
  // Tells how much of this stripe has moved so far; a retry starts again from 0.
  const std::function<void(std::uint64_t)>& moved;
};

struct StripePlan {
  std::uint64_t total_bytes;
  std::uint64_t stripe_bytes;
  int workers;
  // How long all stripes may stand still.
  std::chrono::milliseconds stall_timeout;
  // Called after a stall has stopped the stripes.
  std::function<void()> on_stall;
};

// Has up to `plan.workers` threads take stripes in turn, while the calling thread watches.
// `monitor` may be empty. Returns the first failure, when no stripe is moving any more.
Status RunStripes(Executor& executor, const StripePlan& plan, const core::Monitor& monitor,
                  const std::function<Status(const Stripe&)>& move);

}  // namespace gpumemd::internal
