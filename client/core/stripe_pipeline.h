// Moving a transfer through a ring's staging: while the daemon copies some stripes over the bus,
// threads of this process fill or empty the next.

#pragma once

#include "client/core/transfer.h"

namespace gpumemd::core {

// The staging that a transfer of `size` bytes should have. A power of two.
std::uint64_t StagingFor(std::uint64_t size);

// Sends all stripes of a transfer whose call has been posted, and returns when they have arrived.
// The ring may have any amount of staging.
Status MoveStripes(Session& session, RingClient& ring, const Transfer& transfer);
// Sends a transfer whose call has been posted as a single stripe, which lies at `pinned_offset` in
// the pinned memory, and returns when it has arrived.
Status MoveOneStripe(Session& session, RingClient& ring, const Transfer& transfer,
                     std::uint64_t pinned_offset);

// Tells the transfer's monitor, if it has one, that nothing is done yet.
inline Status PollMonitor(const Transfer& transfer) {
  return transfer.monitor ? transfer.monitor(0) : OkStatus();
}

}  // namespace gpumemd::core
