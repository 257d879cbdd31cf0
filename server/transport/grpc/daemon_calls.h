// The calls about the daemon and its leases.

#pragma once

#include <grpcpp/support/sync_stream.h>

#include "gpumemd/v1/daemon.pb.h"
#include "server/dispatch/dispatcher.h"
#include "server/net/tcp_connections.h"
#include "server/transport/grpc/cancellation_watch.h"

namespace gpumemd::server {

absl::Status ServeGetInfo(const AuthenticatedCall& authenticated, const v1::GetInfoRequest& request,
                          v1::GetInfoResponse& response);
absl::Status ServeListDevices(const AuthenticatedCall& authenticated,
                              const v1::ListDevicesRequest& request,
                              v1::ListDevicesResponse& response);
absl::Status ServeGetUsage(const AuthenticatedCall& authenticated,
                           const v1::GetUsageRequest& request, v1::GetUsageResponse& response);

absl::Status ServeOpenLease(const AuthenticatedCall& authenticated,
                            const v1::OpenLeaseRequest& request, v1::OpenLeaseResponse& response);
absl::Status ServeKeepLease(const AuthenticatedCall& authenticated,
                            const v1::KeepLeaseRequest& request,
                            grpc::ServerWriter<v1::KeepLeaseResponse>& writer,
                            const Dispatcher& dispatcher, const TcpConnections& connections,
                            CancellationWatch& cancellations);
absl::Status ServeCloseLease(const AuthenticatedCall& authenticated);
absl::Status ServeListLeases(const AuthenticatedCall& authenticated,
                             const v1::ListLeasesRequest& request,
                             v1::ListLeasesResponse& response);
absl::Status ServeEndLease(const AuthenticatedCall& authenticated,
                           const v1::EndLeaseRequest& request, v1::EndLeaseResponse& response);

}  // namespace gpumemd::server
