#include "server/rpc/descriptor_service.h"

#include <fcntl.h>
#include <sys/socket.h>

#include "absl/container/flat_hash_map.h"
#include "common/descriptor_socket.h"
#include "common/status.h"
#include "server/device/log.h"

namespace gpumemd::server {
namespace {

constexpr std::chrono::seconds kTimeToProve(20);
// Beyond these, a connection is served only while it shows valid tickets.
constexpr std::uint64_t kMaxUnproven = 64;

// A client has one, and another for its mappings from before a failure.
constexpr std::uint64_t kConnectionsPerLease = 2;

class DescriptorConnection {
 public:
  DescriptorConnection(Engine& engine, UniqueFd socket, std::shared_ptr<Tally> unproven)
      : engine_(engine), socket_(std::move(socket)), unproven_(std::move(unproven)) {}

  void Serve() {
    ::fcntl(socket_.get(), F_SETFL, 0);  // Blocking.
    const std::stop_callback on_close(engine_.leases().closed(),
                                      [this] { ::shutdown(socket_.get(), SHUT_RDWR); });
    if (!AwaitProof()) return;
    SetTimeout({});
    while (ServeRequest()) {
    }
    tenant_->descriptor_connections.Remove();
  }

 private:
  struct Mapping {
    Ticket ticket;
    std::shared_ptr<void> log_entry;
  };

  // Serves requests until one redeems a ticket. False if the connection should end instead.
  bool AwaitProof() {
    const auto deadline = std::chrono::steady_clock::now() + kTimeToProve;
    const bool counted = unproven_->Add(kMaxUnproven);
    // Enough for "locks" and then "map".
    int spare_requests = 2;
    while (tenant_ == nullptr && (counted || spare_requests-- > 0)) {
      const auto left =
          std::chrono::ceil<std::chrono::seconds>(deadline - std::chrono::steady_clock::now());
      if (left.count() <= 0) break;
      SetTimeout(left);
      shown_ = false;
      if (!ServeRequest() || (!counted && !shown_)) break;
    }
    if (counted) unproven_->Remove();
    return tenant_ != nullptr;
  }

  // The first ticket makes the connection one of its tenant's.
  absl::StatusOr<Ticket> Redeem(const std::string& id) {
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

  // Zero means none.
  void SetTimeout(std::chrono::seconds timeout) const {
    const timeval value{.tv_sec = timeout.count()};
    for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
      ::setsockopt(socket_.get(), SOL_SOCKET, option, &value, sizeof value);
    }
  }

  // False once the connection has ended.
  bool ServeRequest() {
    const absl::StatusOr<Packet> request = ReceivePacket(socket_.get());
    if (!request.ok()) return false;
    if (const absl::Status status = Handle(request->text); !status.ok()) {
      SendPacket(socket_.get(), ErrorPacket(status)).IgnoreError();
    }
    return true;
  }

  absl::Status Handle(const std::string& request) {
    const auto [verb, argument] = SplitWord(request);
    const std::string ticket(argument);
    if (verb == "locks") return SendLocks(ticket);
    if (verb == "map") return Map(ticket);
    if (verb != "release") {
      return Error(Reason::kInvalidArgument,
                   R"(the request is not "locks TICKET", "map TICKET" or "release TICKET")");
    }
    if (mappings_.erase(ticket) == 0) Redeem(ticket).IgnoreError();
    return SendPacket(socket_.get(), "ok");
  }

  absl::Status SendLocks(const std::string& ticket) {
    RETURN_IF_ERROR(engine_.status());
    ASSIGN_OR_RETURN(const Ticket found, engine_.leases().FindTicket(ticket));
    shown_ = true;
    if (engine_.custody() == nullptr) {
      return Error(Reason::kUnsupported, "a daemon without a keeper has no lock file");
    }
    ASSIGN_OR_RETURN(const auto log, engine_.custody()->LogOf(found->holder().identity().tenant));
    ASSIGN_OR_RETURN(const UniqueFd locks, log->OpenLocks());
    return SendPacket(socket_.get(), "ok", {&locks, 1});
  }

  absl::Status Map(const std::string& ticket) {
    RETURN_IF_ERROR(engine_.status());
    Mapping mapping;
    ASSIGN_OR_RETURN(mapping.ticket, Redeem(ticket));
    const Export& exported = *mapping.ticket;
    exported.MarkMapped();
    if (Custody* custody = engine_.custody()) {
      ASSIGN_OR_RETURN(const auto log, custody->LogOf(exported.holder().identity().tenant));
      ASSIGN_OR_RETURN(mapping.log_entry, log->Add(exported));
    }
    std::size_t next = 0;
    do {
      std::vector<UniqueFd> descriptors;
      while (next < exported.blocks().size() && descriptors.size() < kDescriptorsPerPacket) {
        ASSIGN_OR_RETURN(descriptors.emplace_back(), exported.OpenBlock(next++));
      }
      RETURN_IF_ERROR(SendPacket(socket_.get(), "ok", descriptors));
    } while (next < exported.blocks().size());
    mappings_.emplace(ticket, std::move(mapping));
    return absl::OkStatus();
  }

  Engine& engine_;
  const UniqueFd socket_;
  const std::shared_ptr<Tally> unproven_;
  bool shown_ = false;        // The last request had a valid ticket.
  Tenant* tenant_ = nullptr;  // Null until a ticket is redeemed.
  absl::flat_hash_map<std::string, Mapping> mappings_;
};

}  // namespace

void DescriptorService::Serve(UniqueFd socket) const {
  const auto connection =
      std::make_shared<DescriptorConnection>(engine_, std::move(socket), unproven_);
  const absl::Status started = engine_.executor().Run([connection] { connection->Serve(); });
  if (!started.ok()) Log(Level::kWarning, "a mapping is held up: {}", MessageOf(started));
}

}  // namespace gpumemd::server
