#include "server/dispatch/dispatcher.h"

#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "server/log/log.h"

namespace gpumemd::server {
namespace {

// A reply, for a repetition of its call.
struct KeptReply {
  std::string bytes;
  Charge charge;
};

// Null if the lease cannot afford it. Small ones are free, so that releasing always works.
std::shared_ptr<const KeptReply> KeepReply(std::string bytes, const Lease& lease) {
  constexpr std::size_t kFreeBytes = 1 * kKiB;
  auto kept = std::make_shared<KeptReply>(KeptReply{std::move(bytes)});
  if (kept->bytes.size() <= kFreeBytes) return kept;
  kept->charge = Charge(lease.budget());
  return kept->charge.Add(kept->bytes.size()).ok() ? kept : nullptr;
}

// Runs `body` to fill `reply`, unless the call has run before.
absl::Status RunOrReplay(Call& call, Dispatcher::Reply reply, Dispatcher::LeasedBody body) {
  if (!call.sequenced()) return body(call);
  bool ran = false;
  const auto run = [&]() -> absl::StatusOr<std::shared_ptr<const KeptReply>> {
    ran = true;
    RETURN_IF_ERROR(body(call));
    return KeepReply(reply.save(), call.caller().lease());
  };
  ASSIGN_OR_RETURN(const auto kept, call.Once<std::shared_ptr<const KeptReply>>(run));
  if (ran || (kept && reply.restore(kept->bytes))) return absl::OkStatus();
  return Error(
      Reason::kLimitExceeded,
      "the call has run, but its reply did not fit the lease's bookkeeping_bytes and is lost");
}

}  // namespace

absl::Status Dispatcher::Admit(Method method, CallContext& context, Body body) const {
  using Clock = std::chrono::steady_clock;
  const auto start = observe_ ? Clock::now() : Clock::time_point();
  absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto principal, identify_(context));
    if (principal->role >= method.needed) return body({engine_, *principal, context});
    return Error(Reason::kPermissionDenied, "{} needs the role {}, and the credentials are {}",
                 method.name, RoleName(method.needed), RoleName(principal->role));
  }();
  if (observe_) observe_(method.name, status, Clock::now() - start);
  // Not its message, which may name a handle.
  if (!status.ok()) {
    Log(Level::kDebug, "{} failed with {}", method.name, ReasonName(ReasonOf(status)));
  }
  return status;
}

absl::Status Dispatcher::WithLease(Method method, CallContext& context, LeasedBody body) const {
  return Admit(method, context, [&](const AuthenticatedCall& authenticated) -> absl::Status {
    ASSIGN_OR_RETURN(const auto call, Call::Begin(authenticated, method.name));
    return body(*call);
  });
}

absl::Status Dispatcher::Unary(Method method, CallContext& context, Reply reply,
                               LeasedBody body) const {
  return WithLease(method, context, [&](Call& call) { return RunOrReplay(call, reply, body); });
}

absl::Status Dispatcher::LeaseOptional(Method method, CallContext& context, Reply reply,
                                       Body body) {
  return Admit(method, context, [&](const AuthenticatedCall& authenticated) -> absl::Status {
    if (authenticated.NamesLease()) {
      ASSIGN_OR_RETURN(const auto call, Call::Begin(authenticated, method.name));
      return RunOrReplay(*call, reply, [&](Call&) { return body(authenticated); });
    }
    RETURN_IF_ERROR(engine_.status());
    BoundedCounter& calls = LeaselessCallsOf(authenticated.principal.tenant);
    if (const std::uint64_t limit = engine_.limits().calls_in_flight; !calls.Add(limit)) {
      return LimitReached("tenant", limit, "calls without a lease in flight");
    }
    const absl::Cleanup count_down = [&calls] { calls.Remove(); };
    return body(authenticated);
  });
}

BoundedCounter& Dispatcher::LeaselessCallsOf(const std::string& tenant) {
  const std::lock_guard lock(mutex_);
  return leaseless_calls_[tenant];
}

}  // namespace gpumemd::server
