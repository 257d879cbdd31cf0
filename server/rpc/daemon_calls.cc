#include "server/rpc/daemon_calls.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>

#include "common/wire/messages.h"
#include "server/transfer/listing.h"

namespace gpumemd::server {

absl::Status ServeGetInfo(const Arrival& arrival, const v1::GetInfoRequest&,
                          v1::GetInfoResponse& response) {
  response = wire::ToProto(arrival.engine.GetInfo(arrival.principal));
  return absl::OkStatus();
}

absl::Status ServeListDevices(const Arrival& arrival, const v1::ListDevicesRequest&,
                              v1::ListDevicesResponse& response) {
  ASSIGN_OR_RETURN(const auto devices, arrival.engine.pools().ListDevices());
  for (const DeviceInfo& device : devices) *response.add_devices() = wire::ToProto(device);
  return absl::OkStatus();
}

absl::Status ServeGetUsage(const Arrival& arrival, const v1::GetUsageRequest&,
                           v1::GetUsageResponse& response) {
  response = wire::ToProto(arrival.engine.GetUsage(arrival.principal.VisibleTenant()));
  return absl::OkStatus();
}

absl::Status ServeOpenLease(const Arrival& arrival, const v1::OpenLeaseRequest& request,
                            v1::OpenLeaseResponse& response) {
  // A larger number might not fit the duration.
  const auto ttl_ms = std::min<std::uint64_t>(request.ttl_ms(), LeaseTable::kLongestTtl.count());
  LeaseOptions options{.tenant = arrival.principal.tenant,
                       .label = request.label(),
                       .ttl = std::chrono::milliseconds(ttl_ms),
                       .end_on_disconnect = request.end_on_disconnect(),
                       .peer = arrival.Peer(),
                       .read_only = arrival.principal.role == Role::kReadOnly};
  ASSIGN_OR_RETURN(const auto lease, arrival.engine.leases().Open(std::move(options)));
  response.set_token(lease->token().ToString());
  response.set_ttl_ms(lease->options().ttl.count());
  return absl::OkStatus();
}

absl::Status ServeKeepLease(const Arrival& arrival,
                            grpc::ServerWriter<v1::KeepLeaseResponse>& writer) {
  ASSIGN_OR_RETURN(const auto lease, arrival.FindLease());
  RETURN_IF_ERROR(lease->Attach());
  writer.Write({});
  WaitWhileAttached(arrival.context, lease->ended(), [] { return true; });
  absl::Status status = lease->status();
  if (lease->Detach()) arrival.engine.leases().End(lease, "its client disconnected");
  return status;
}

absl::Status ServeCloseLease(const Arrival& arrival) {
  const auto lease = arrival.FindLease();
  if (lease.ok()) arrival.engine.leases().End(*lease, "it was closed");
  return ReasonOf(lease.status()) == Reason::kLeaseEnded ? absl::OkStatus() : lease.status();
}

absl::Status ServeListLeases(const Arrival& arrival, const v1::ListLeasesRequest& request,
                             v1::ListLeasesResponse& response) {
  const PageRequest wanted{request.page_size(), request.page_token()};
  ASSIGN_OR_RETURN(const auto page, ListLeases(arrival.engine, arrival.principal, wanted));
  for (const LeaseInfo& lease : page.entries) *response.add_leases() = wire::ToProto(lease);
  response.set_next_page_token(page.next_token);
  return absl::OkStatus();
}

absl::Status ServeEndLease(const Arrival& arrival, const v1::EndLeaseRequest& request,
                           v1::EndLeaseResponse&) {
  LeaseTable& leases = arrival.engine.leases();
  const std::shared_ptr<Lease> lease = leases.Find(request.id());
  if (!lease) {
    return Error(Reason::kLeaseEnded, "lease {} has ended, or never existed", request.id());
  }
  leases.End(lease, "an admin ended it");
  return absl::OkStatus();
}

}  // namespace gpumemd::server
