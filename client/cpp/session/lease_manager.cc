#include "client/cpp/session/lease_manager.h"

#include <algorithm>

#include "client/cpp/session/connection.h"
#include "client/cpp/session/transport.h"
#include "common/base/sleep.h"

namespace gpumemd::internal {

absl::Status LeaseManager::Open() {
  ASSIGN_OR_RETURN(std::unique_ptr<Lease> lease,
                   Lease::Open(connection_.transport(), connection_.options()));
  if (!leases_.empty()) leases_.back()->Detach();
  const std::chrono::milliseconds interval = lease->ttl() / 4;
  connection_.releases().Clear();
  connection_.session().SetLease(lease->token(), lease->info().may_map);
  current_ = leases_.emplace_back(std::move(lease)).get();
  if (connection_.address().is_unix()) return absl::OkStatus();

  // Over TCP, calls prove life better than an open stream does: a vanished client's lease then ends
  // within its TTL, not a ping timeout later.
  ASSIGN_OR_RETURN(renewer_, StartThread([this, interval](const std::stop_token& stop) {
                     RenewUntil(stop, interval);
                   }));
  return absl::OkStatus();
}

absl::Status LeaseManager::ReplaceIfEnded(std::chrono::milliseconds timeout,
                                          const std::stop_token& stop) {
  const auto give_up = std::chrono::steady_clock::now() + std::clamp(timeout, {}, core::kForever);
  // The first try may only find that the old connection has broken.
  for (int tries = 1;; ++tries) {
    RETURN_IF_ERROR(connection_.CheckUsable());
    absl::Status status = TryToReplace();
    const bool late = tries > 1 && std::chrono::steady_clock::now() >= give_up;
    if (!MeansDaemonUnavailable(ReasonOf(status)) || late ||
        !SleepUnlessStopped(kReconnectStep / 10, stop)) {
      return status;
    }
    connection_.transport().AwaitChannel();
  }
}

absl::Status LeaseManager::TryToReplace() {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(connection_.CheckUsable());
  v1::BatchResponse response;
  absl::Status status = connection_.calls().TryOnce(v1::BatchRequest(), response);
  if (ReasonOf(status) == Reason::kCancelled)
    status = connection_.calls().ExplainCancellation(status, {});
  return MeansLeaseGone(ReasonOf(status)) ? Open() : status;
}

void LeaseManager::RenewUntil(const std::stop_token& stop, std::chrono::milliseconds interval) {
  while (
      SleepUnlessStopped(connection_.releases().unanswered() ? kReconnectStep : interval, stop)) {
    connection_.transport().AwaitChannel();
    connection_.releases().Flush(stop);
  }
}

absl::Status LeaseManager::Close() {
  const std::lock_guard lock(mutex_);
  renewer_ = {};
  connection_.releases().Close();
  v1::CloseLeaseResponse response;
  return connection_.calls().TryOnce(v1::CloseLeaseRequest(), response);
}

}  // namespace gpumemd::internal
