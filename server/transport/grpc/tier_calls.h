// The calls about which bundles are resident.

#pragma once

#include "gpumemd/v1/tier.pb.h"
#include "server/dispatch/call.h"

namespace gpumemd::server {

absl::Status ServeLock(Call& call, const v1::LockRequest& request, v1::LockResponse& response);
absl::Status ServeUnlock(Call& call, const v1::UnlockRequest& request,
                         v1::UnlockResponse& response);
absl::Status ServeDemote(Call& call, const v1::DemoteRequest& request,
                         v1::DemoteResponse& response);
absl::Status ServeMakeRoom(Call& call, const v1::MakeRoomRequest& request,
                           v1::MakeRoomResponse& response);
absl::Status ServeOffer(Call& call, const v1::OfferRequest& request, v1::OfferResponse& response);
absl::Status ServeAwaitRecall(Call& call, const v1::AwaitRecallRequest& request,
                              v1::AwaitRecallResponse& response);

}  // namespace gpumemd::server
