// The calls about the daemon and its leases.

#pragma once

#include <grpcpp/support/sync_stream.h>

#include "gpumemd/v1/daemon.pb.h"
#include "server/rpc/call.h"

namespace gpumemd::server {

absl::Status ServeGetInfo(const Arrival& arrival, const v1::GetInfoRequest& request,
                          v1::GetInfoResponse& response);
absl::Status ServeListDevices(const Arrival& arrival, const v1::ListDevicesRequest& request,
                              v1::ListDevicesResponse& response);
absl::Status ServeGetUsage(const Arrival& arrival, const v1::GetUsageRequest& request,
                           v1::GetUsageResponse& response);

absl::Status ServeOpenLease(const Arrival& arrival, const v1::OpenLeaseRequest& request,
                            v1::OpenLeaseResponse& response);
absl::Status ServeKeepLease(const Arrival& arrival,
                            grpc::ServerWriter<v1::KeepLeaseResponse>& writer);
absl::Status ServeCloseLease(const Arrival& arrival);
absl::Status ServeListLeases(const Arrival& arrival, const v1::ListLeasesRequest& request,
                             v1::ListLeasesResponse& response);
absl::Status ServeEndLease(const Arrival& arrival, const v1::EndLeaseRequest& request,
                           v1::EndLeaseResponse& response);

}  // namespace gpumemd::server
