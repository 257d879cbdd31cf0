#include "server/rpc/admission.h"

#include <chrono>

#include "absl/cleanup/cleanup.h"
#include "server/device/log.h"
#include "server/rpc/access.h"
#include "server/rpc/metrics.h"

namespace gpumemd::server {
namespace {

// A reply, for a repetition of its call.
struct KeptReply {
  std::string bytes;
  Charge charge;
};

// Null if the lease cannot afford it. Small ones are free, so that releasing always works.
std::shared_ptr<const KeptReply> KeepReply(const Admission::Response& response,
                                           const Lease& lease) {
  constexpr std::size_t kFreeBytes = 1 * kKiB;
  auto kept = std::make_shared<KeptReply>(KeptReply{response.SerializeAsString()});
  if (kept->bytes.size() <= kFreeBytes) return kept;
  kept->charge = Charge(lease.budget());
  return kept->charge.Add(kept->bytes.size()).ok() ? kept : nullptr;
}

// Runs `body` to fill `response`, unless the call has run before.
absl::Status RunOrReplay(Call& call, Admission::Response& response, Admission::LeasedBody body) {
  if (!call.sequenced()) return body(call);
  bool ran = false;
  const auto run = [&]() -> absl::StatusOr<std::shared_ptr<const KeptReply>> {
    ran = true;
    RETURN_IF_ERROR(body(call));
    return KeepReply(response, call.caller().lease());
  };
  ASSIGN_OR_RETURN(const auto reply, call.Once<std::shared_ptr<const KeptReply>>(run));
  if (ran || (reply && response.ParseFromString(reply->bytes))) return absl::OkStatus();
  return Error(
      Reason::kLimitExceeded,
      "the call has run, but its reply did not fit the lease's bookkeeping_bytes and is lost");
}

}  // namespace

grpc::Status Admission::Admit(Method method, grpc::ServerContext& context, Body body) const {
  const auto start = std::chrono::steady_clock::now();
  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto principal, access_.Identify(context));
    if (principal->role >= method.needed) return body({engine_, *principal, context});
    return Error(Reason::kPermissionDenied, "{} needs the role {}, and the credentials are {}",
                 method.name, RoleName(method.needed), RoleName(principal->role));
  }();
  if (metrics_ != nullptr) {
    metrics_->Observe(method.name, status, std::chrono::steady_clock::now() - start);
  }
  // Not its message, which may name a handle.
  if (!status.ok()) {
    Log(Level::kDebug, "{} failed with {}", method.name, ReasonName(ReasonOf(status)));
  }
  return Conclude(context, status);
}

grpc::Status Admission::WithLease(Method method, grpc::ServerContext& context,
                                  LeasedBody body) const {
  return Admit(method, context, [&](const Arrival& arrival) -> absl::Status {
    ASSIGN_OR_RETURN(const auto call, Call::Begin(arrival, method.name));
    return body(*call);
  });
}

grpc::Status Admission::Unary(Method method, grpc::ServerContext& context, Response& response,
                              LeasedBody body) const {
  return WithLease(method, context, [&](Call& call) { return RunOrReplay(call, response, body); });
}

grpc::Status Admission::LeaseOptional(Method method, grpc::ServerContext& context,
                                      Response& response, Body body) {
  return Admit(method, context, [&](const Arrival& arrival) -> absl::Status {
    if (arrival.NamesLease()) {
      ASSIGN_OR_RETURN(const auto call, Call::Begin(arrival, method.name));
      return RunOrReplay(*call, response, [&](Call&) { return body(arrival); });
    }
    RETURN_IF_ERROR(engine_.status());
    Tally& calls = LeaselessCallsOf(arrival.principal.tenant);
    if (const std::uint64_t limit = engine_.limits().calls_in_flight; !calls.Add(limit)) {
      return LimitReached("tenant", limit, "calls without a lease in flight");
    }
    const absl::Cleanup count_down = [&calls] { calls.Remove(); };
    return body(arrival);
  });
}

Tally& Admission::LeaselessCallsOf(const std::string& tenant) {
  const std::lock_guard lock(mutex_);
  return leaseless_calls_[tenant];
}

absl::Status ExpectMayMap(const Arrival& arrival) {
  if (arrival.Peer() != "unix") {
    return Error(Reason::kNotLocal, "mapping needs the daemon's local socket, and this is TCP");
  }
  if (arrival.principal.may_map) return absl::OkStatus();
  return Error(Reason::kPermissionDenied, "tenant {} may not map memory",
               Quote(arrival.principal.tenant));
}

}  // namespace gpumemd::server
