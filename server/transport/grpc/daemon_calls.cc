#include "server/transport/grpc/daemon_calls.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>

#include "common/wire/messages.h"
#include "server/operations/listing.h"
#include "server/transport/grpc/context.h"

namespace gpumemd::server {

absl::Status ServeGetInfo(const AuthenticatedCall& authenticated, const v1::GetInfoRequest&,
                          v1::GetInfoResponse& response) {
  response = wire::ToProto(authenticated.engine.GetInfo(authenticated.principal));
  return absl::OkStatus();
}

absl::Status ServeListDevices(const AuthenticatedCall& authenticated, const v1::ListDevicesRequest&,
                              v1::ListDevicesResponse& response) {
  ASSIGN_OR_RETURN(const auto devices, authenticated.engine.pools().ListDevices());
  for (const DeviceInfo& device : devices) *response.add_devices() = wire::ToProto(device);
  return absl::OkStatus();
}

absl::Status ServeGetUsage(const AuthenticatedCall& authenticated, const v1::GetUsageRequest&,
                           v1::GetUsageResponse& response) {
  response = wire::ToProto(authenticated.engine.GetUsage(authenticated.principal.VisibleTenant()));
  return absl::OkStatus();
}

absl::Status ServeOpenLease(const AuthenticatedCall& authenticated,
                            const v1::OpenLeaseRequest& request, v1::OpenLeaseResponse& response) {
  // A larger number might not fit the duration.
  const auto ttl_ms = std::min<std::uint64_t>(request.ttl_ms(), LeaseTable::kLongestTtl.count());
  LeaseOptions options{.tenant = authenticated.principal.tenant,
                       .label = request.label(),
                       .ttl = std::chrono::milliseconds(ttl_ms),
                       .end_on_disconnect = request.end_on_disconnect(),
                       .peer = authenticated.context.Peer(),
                       .read_only = authenticated.principal.role == Role::kReadOnly};
  ASSIGN_OR_RETURN(const auto lease, authenticated.engine.leases().Open(std::move(options)));
  response.set_token(lease->token().ToString());
  response.set_ttl_ms(lease->options().ttl.count());
  return absl::OkStatus();
}

absl::Status ServeKeepLease(const AuthenticatedCall& authenticated,
                            const v1::KeepLeaseRequest& request,
                            grpc::ServerWriter<v1::KeepLeaseResponse>& writer,
                            const Dispatcher& dispatcher, const TcpConnections& connections,
                            CancellationWatch& cancellations) {
  const CallContext& context = authenticated.context;
  ASSIGN_OR_RETURN(const auto lease, authenticated.FindLease());
  RETURN_IF_ERROR(lease->Attach());
  const bool suspends_ttl = !request.renew_on_traffic();
  if (suspends_ttl) lease->Hold();
  writer.Write({});

  const auto socket =
      suspends_ttl ? std::nullopt : connections.Find(TcpPeer::Parse(context.Peer()));
  absl::Status status;
  if (socket) {
    std::uint64_t received = socket->ReceivedBytes();
    WaitWhileAttached(context, lease->ended(), [&] {
      const std::uint64_t now = socket->ReceivedBytes();
      if (now <= std::exchange(received, now)) return true;
      status = dispatcher.Identify(context).status();  // Revoked credentials renew nothing.
      if (status.ok()) lease->Renew();
      return status.ok();
    });
  } else {
    cancellations.Wait(context, lease->ended());
  }
  status.Update(lease->status());
  if (suspends_ttl) lease->Unhold();
  if (lease->Detach()) authenticated.engine.leases().End(lease, "its client disconnected");
  return status;
}

absl::Status ServeCloseLease(const AuthenticatedCall& authenticated) {
  const auto lease = authenticated.FindLease();
  if (lease.ok()) authenticated.engine.leases().End(*lease, "it was closed");
  return ReasonOf(lease.status()) == Reason::kLeaseEnded ? absl::OkStatus() : lease.status();
}

absl::Status ServeListLeases(const AuthenticatedCall& authenticated,
                             const v1::ListLeasesRequest& request,
                             v1::ListLeasesResponse& response) {
  const PageRequest wanted{request.page_size(), request.page_token()};
  ASSIGN_OR_RETURN(const auto page,
                   ListLeases(authenticated.engine, authenticated.principal, wanted));
  for (const LeaseInfo& lease : page.entries) *response.add_leases() = wire::ToProto(lease);
  response.set_next_page_token(page.next_token);
  return absl::OkStatus();
}

absl::Status ServeEndLease(const AuthenticatedCall& authenticated,
                           const v1::EndLeaseRequest& request, v1::EndLeaseResponse&) {
  LeaseTable& leases = authenticated.engine.leases();
  const std::shared_ptr<Lease> lease = leases.Find(request.id());
  if (!lease) {
    return Error(Reason::kLeaseEnded, "lease {} has ended, or never existed", request.id());
  }
  leases.End(lease, "an admin ended it");
  return absl::OkStatus();
}

}  // namespace gpumemd::server
