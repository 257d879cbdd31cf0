#include "client/core/transfer.h"

#include "client/core/stripe_pipeline.h"

namespace gpumemd::core {
namespace {

// False if the ring cannot carry it after all.
StatusOr<bool> TransferThrough(RingClient& ring, Session& session, const Transfer& transfer,
                               const WaitLimits& limits) {
  const auto* pinned = std::get_if<PinnedLocation>(&transfer.local);
  const std::string_view pinned_handle = pinned != nullptr ? pinned->handle : std::string_view();
  const std::string authorization = session.Authorization();
  AwaitedCall call(session.sequence());
  RETURN_IF_ERROR(call.Begin(limits));
  if (!ring.PostIfFits(transfer.is_upload ? ring::Kind::kUpload : ring::Kind::kDownload,
                       call.metadata(), authorization, transfer.handle, transfer.offset,
                       transfer.size, transfer.stream, pinned_handle)) {
    return false;
  }
  // The daemon checks the call while the first stripe is being filled.
  ring.Wake();
  // After any failure there may be stripes on their way.
  ring.set_abandoned(true);
  Status status = pinned != nullptr ? MoveOneStripe(session, ring, transfer, pinned->offset)
                                    : MoveStripes(session, ring, transfer);
  if (status.reason() == Reason::kUnreachable && ring.hung_up()) return false;
  if (status.reason() == Reason::kTimeout) return Annotate(status, "the transfer stood still");
  RETURN_IF_ERROR(status);
  ring.set_abandoned(false);
  return true;
}

}  // namespace

StatusOr<bool> TransferLocally(Session& session, const Transfer& transfer) {
  RETURN_IF_ERROR(session.CheckUsable());
  const bool is_pinned = std::holds_alternative<PinnedLocation>(transfer.local);
  if (transfer.size == 0 || !session.may_use_rings()) return false;
  if (!is_pinned && session.WhyNoStaging()) return false;

  Status stopped;
  const auto check_stop = [&transfer, &stopped] { return stopped = PollMonitor(transfer); };
  const WaitLimits limits{session.timeout(), check_stop};
  StatusOr<RingPool::Loan> loan = session.rings().Take(limits);
  Status ready = loan.status();
  if (ready.ok() && !is_pinned) {
    const bool small = transfer.size <= kInlineBytes;
    if (small && loan->ring().staging().empty() && !session.rings().CountSmallTransfer())
      return false;
    ready = loan->EnsureStaging(StagingFor(transfer.size), limits);
  }
  RETURN_IF_ERROR(stopped);
  if (ready.ok()) return TransferThrough(loan->ring(), session, transfer, limits);
  if (!IsTimeoutOrCancelled(ready)) return false;
  return Annotate(ready, "the transfer stood still");
}

std::optional<std::string> WhyNoLocalTransfers(Session& session) {
  if (const Status usable = session.CheckUsable(); !usable.ok()) return usable.message();
  if (auto cause = session.WhyNoStaging()) return cause;
  session.rings().ForgetRefusals();
  const WaitLimits limits{session.timeout()};
  StatusOr<RingPool::Loan> loan = session.rings().Take(limits);
  const Status status =
      loan.ok() ? loan->EnsureStaging(RingPool::kSmallestStaging, limits) : loan.status();
  return status.ok() ? std::nullopt : std::optional(status.message());
}

}  // namespace gpumemd::core
