#include "server/transport/socket/mapping_requests.h"

#include "common/base/descriptor_socket.h"

namespace gpumemd::server {

MappingRequests::~MappingRequests() {
  if (tenant_ != nullptr) tenant_->descriptor_connections.Remove();
}

absl::StatusOr<Ticket> MappingRequests::Redeem(const std::string& id) {
  // A client has one, and another for its mappings from before a failure.
  constexpr std::uint64_t kConnectionsPerLease = 2;
  ASSIGN_OR_RETURN(Ticket ticket, engine_.leases().Redeem(id));
  if (tenant_ != nullptr) return ticket;
  Tenant& tenant = engine_.leases().TenantNamed(ticket->holder().identity().tenant);
  const std::uint64_t limit = kConnectionsPerLease * engine_.limits().leases;
  if (!tenant.descriptor_connections.Add(limit)) {
    return LimitReached("tenant", limit, "connections to the descriptor socket");
  }
  tenant_ = &tenant;
  return ticket;
}

absl::Status MappingRequests::SendLocks(const std::string& ticket) {
  RETURN_IF_ERROR(engine_.status());
  ASSIGN_OR_RETURN(const Ticket found, engine_.leases().FindTicket(ticket));
  if (engine_.keeper_sync() == nullptr) {
    return Error(Reason::kUnsupported, "a daemon without a keeper has no lock file");
  }
  ASSIGN_OR_RETURN(const auto log, engine_.keeper_sync()->LogOf(found->holder().identity().tenant));
  ASSIGN_OR_RETURN(const UniqueFd locks, log->OpenLocks());
  return SendPacket(socket_, "ok", {&locks, 1});
}

absl::Status MappingRequests::Map(const std::string& ticket) {
  RETURN_IF_ERROR(engine_.status());
  Mapping mapping;
  ASSIGN_OR_RETURN(mapping.ticket, Redeem(ticket));
  const Export& exported = *mapping.ticket;
  exported.MarkMapped();
  if (KeeperSync* keeper_sync = engine_.keeper_sync()) {
    ASSIGN_OR_RETURN(const auto log, keeper_sync->LogOf(exported.holder().identity().tenant));
    ASSIGN_OR_RETURN(mapping.log_entry, log->Add(exported));
  }
  std::size_t next = 0;
  do {
    std::vector<UniqueFd> descriptors;
    while (next < exported.blocks().size() && descriptors.size() < kDescriptorsPerPacket) {
      ASSIGN_OR_RETURN(descriptors.emplace_back(), exported.OpenBlock(next++));
    }
    RETURN_IF_ERROR(SendPacket(socket_, "ok", descriptors));
  } while (next < exported.blocks().size());
  mappings_.emplace(ticket, std::move(mapping));
  return absl::OkStatus();
}

absl::Status MappingRequests::Release(const std::string& ticket) {
  if (mappings_.erase(ticket) == 0) Redeem(ticket).IgnoreError();
  return SendPacket(socket_, "ok");
}

}  // namespace gpumemd::server
