#include "server/transport/grpc/tier_calls.h"

#include "common/wire/messages.h"
#include "server/transport/grpc/request_fields.h"

namespace gpumemd::server {
namespace {

absl::Status ReplyWith(const absl::StatusOr<BundleInfo>& bundle, auto& response) {
  if (bundle.ok()) *response.mutable_bundle() = wire::ToProto(*bundle);
  return bundle.status();
}

}  // namespace

absl::Status ServeLock(Call& call, const v1::LockRequest& request, v1::LockResponse& response) {
  return ReplyWith(Lock(call.caller(), WakeParamsOf(call, request)), response);
}

absl::Status ServeUnlock(Call& call, const v1::UnlockRequest& request,
                         v1::UnlockResponse& response) {
  Caller& caller = call.caller();
  return ReplyWith(SetLocked(caller.engine(), caller.KeyOf(request.name()), false), response);
}

absl::Status ServeDemote(Call& call, const v1::DemoteRequest& request,
                         v1::DemoteResponse& response) {
  return ReplyWith(
      Demote(call.caller(), request.name(), request.to_disk(), ExpectedVersion(request)), response);
}

absl::Status ServeMakeRoom(Call& call, const v1::MakeRoomRequest& request,
                           v1::MakeRoomResponse& response) {
  ASSIGN_OR_RETURN(const std::uint64_t free, MakeRoom(call.caller(), request.device(),
                                                      request.size_bytes(), request.partial()));
  response.set_free_bytes(free);
  return absl::OkStatus();
}

absl::Status ServeOffer(Call& call, const v1::OfferRequest& request,
                        v1::OfferResponse& /*response*/) {
  Offers& offers = call.lease()->offers();
  if (!request.names().empty()) {
    return offers.Set(request.id(), {request.names().begin(), request.names().end()},
                      request.in_use());
  }
  offers.Withdraw(request.id());
  return absl::OkStatus();
}

absl::Status ServeAwaitRecall(Call& call, const v1::AwaitRecallRequest& request,
                              v1::AwaitRecallResponse& response) {
  call.EndWithConnection();
  ASSIGN_OR_RETURN(
      const std::vector<std::uint64_t> ids,
      call.lease()->offers().AwaitRecall({request.known().begin(), request.known().end()},
                                         DeadlineOf(request), call.caller().interrupt()));
  response.mutable_ids()->Add(ids.begin(), ids.end());
  return absl::OkStatus();
}

}  // namespace gpumemd::server
