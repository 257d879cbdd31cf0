#include "client/core/local_call.h"

namespace gpumemd::core {
namespace {

Status ReceiveResponse(RingClient& ring, const WaitLimits& limits, std::string& response) {
  response.clear();
  while (true) {
    ring.Wake();
    ASSIGN_OR_RETURN(const ring::Message message, ring.Receive(limits));
    std::string_view part;
    if (!message.Parse(part)) return Error(Reason::kUnknown, "the daemon's reply is malformed");
    response += part;
    if (message.kind != ring::Kind::kPart) return OkStatus();
    ring.Post(ring::Kind::kNext);
  }
}

}  // namespace

bool MayCallLocally(const Session& session, std::string_view method) {
  return session.may_use_rings() && ring::Carries(method);
}

StatusOr<bool> CallLocally(Session& session, const LocalCall& call, const WaitLimits& limits,
                           std::string& response) {
  RETURN_IF_ERROR(session.CheckUsable());
  if (!MayCallLocally(session, call.method)) return false;
  const std::string authorization = session.Authorization();
  if (!ring::Endpoint::Fits(call.sequence, authorization, call.method, call.request)) return false;

  const StatusOr<RingPool::Loan> loan = session.rings().Take(limits);
  if (!loan.ok() && !IsTimeoutOrCancelled(loan.status())) return false;
  RETURN_IF_ERROR(loan);
  RingClient& ring = loan->ring();
  ring.Post(ring::Kind::kCall, call.sequence, authorization, call.method, call.request);
  Status status = ReceiveResponse(ring, limits, response);
  if (ring.hung_up()) return false;
  RETURN_IF_ERROR(status);
  return true;
}

}  // namespace gpumemd::core
