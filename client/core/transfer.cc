#include "client/core/transfer.h"

#include <algorithm>
#include <cstring>

#include "client/core/streaming_copy.h"
#include "common/base/host.h"

namespace gpumemd::core {
namespace {

// More threads than this only queue for the bus, and take CPUs from the daemon.
constexpr unsigned kMaxWorkers = 12;
// A shorter one does not pay for its call and its thread.
constexpr std::uint64_t kShortestLocalStripe = 2 * kMiB;
// A longer transfer is bound by the memory's bandwidth, and gains nothing from the CPU's caches.
constexpr std::uint64_t kLongestCached = 64 * kMiB;

// Each copy has the client's deadline, so nothing else need watch for a stall.
StripePlan StripesFor(std::uint64_t size) {
  // With one CPU, a second thread still fills its slot while the first one's is on the bus.
  static const unsigned workers = std::clamp(AvailableCpus(), 2U, kMaxWorkers);
  const std::uint64_t share = RoundUp(size / workers, kShortestLocalStripe);
  return {size, std::clamp(share, kShortestLocalStripe, kTransferSlotBytes),
          static_cast<int>(workers)};
}

void CopyOnCpu(const Transfer& transfer, std::byte* to, const std::byte* from, std::uint64_t size) {
  if (transfer.size > kLongestCached) {
    StreamingCopy(to, from, size);
  } else {
    std::memcpy(to, from, size);
  }
}

// Has the daemon copy a stripe between pinned memory and the buffer, in the transfer's direction.
Status CopyStripe(Channel& channel, const Transfer& transfer, const Stripe& stripe,
                  const PinnedPlace& pinned) {
  std::string to = Format("{} {}", transfer.handle, transfer.offset + stripe.offset);
  std::string from = Format("{} {}", pinned.handle, pinned.offset);
  if (!transfer.is_upload) std::swap(to, from);
  std::string command = Format("copy {} {} {} {}", to, from, stripe.size,
                               transfer.stream.empty() ? "-" : transfer.stream);
  if (transfer.is_upload && stripe.size < transfer.size) {
    command += Format(" {} {} {}", transfer.write_id, transfer.offset, transfer.size);
  }
  return channel.Call(command, stripe).status();
}

Status MoveStripe(Channel& channel, const Transfer& transfer, const Stripe& stripe) {
  if (const auto* pinned = std::get_if<PinnedPlace>(&transfer.local)) {
    return CopyStripe(channel, transfer, stripe, *pinned);
  }
  const PinnedPlace slot{"slot"};
  if (const auto* read = std::get_if<Reader>(&transfer.local)) {
    RETURN_IF_ERROR((*read)(stripe.offset, {channel.slot(), stripe.size}));
    return CopyStripe(channel, transfer, stripe, slot);
  }
  std::byte* const memory = std::get<std::byte*>(transfer.local) + stripe.offset;
  if (transfer.is_upload) CopyOnCpu(transfer, channel.slot(), memory, stripe.size);
  RETURN_IF_ERROR(CopyStripe(channel, transfer, stripe, slot));
  if (!transfer.is_upload) CopyOnCpu(transfer, memory, channel.slot(), stripe.size);
  return OkStatus();
}

}  // namespace

StatusOr<bool> TransferLocally(Session& session, const Transfer& transfer) {
  RETURN_IF_ERROR(session.CheckUsable());
  const bool is_pinned = std::holds_alternative<PinnedPlace>(transfer.local);
  ChannelPool& pool = is_pinned ? session.plain_channels() : session.staged_channels();
  if (transfer.size == 0 || (!is_pinned && session.ObstacleToStaging())) return false;
  if (!is_pinned && transfer.size <= kInlineBytes && !pool.PaysFor(transfer.size)) return false;

  // A monitor runs while its thread has a channel, which may be the only one that can be had.
  thread_local bool transferring = false;
  if (std::exchange(transferring, true)) return false;
  const std::unique_ptr<bool, void (*)(bool*)> at_end(&transferring,
                                                      [](bool* flag) { *flag = false; });

  const StripePlan plan =
      is_pinned ? StripePlan{transfer.size, transfer.size, 1} : StripesFor(transfer.size);
  std::atomic<bool> begun = false;
  std::atomic<bool> refused = false;
  Status status = RunStripes(session.executor(), plan, transfer.monitor, [&](const Stripe& stripe) {
    Status moved = pool.Use(stripe, [&](Channel& channel) {
      begun = true;
      return MoveStripe(channel, transfer, stripe);
    });
    if (!moved.ok() && moved.reason() != Reason::kTimeout && !stripe.stop.stop_requested()) {
      refused = true;
    }
    return moved;
  });
  if (status.ok()) return true;
  if (refused && !begun) return false;
  // A channel without a slot is counted against the limits only at its first copy.
  if (is_pinned && status.reason() == Reason::kLimitExceeded) return false;
  return status;
}

std::optional<std::string> ObstacleToLocalTransfers(Session& session) {
  if (const Status usable = session.CheckUsable(); !usable.ok()) return usable.message();
  if (auto obstacle = session.ObstacleToStaging()) return obstacle;
  session.staged_channels().ForgetRefusal();
  const Status status = session.staged_channels().Use({.moved = [](std::uint64_t) {}},
                                                      [](Channel&) { return OkStatus(); });
  return status.ok() ? std::nullopt : std::optional(status.message());
}

}  // namespace gpumemd::core
