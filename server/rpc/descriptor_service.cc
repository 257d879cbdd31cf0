#include "server/rpc/descriptor_service.h"

#include <fcntl.h>
#include <sys/socket.h>

#include "absl/container/flat_hash_map.h"
#include "common/descriptor_socket.h"
#include "common/status.h"
#include "server/device/log.h"

namespace gpumemd::server {
namespace {

class DescriptorConnection {
 public:
  DescriptorConnection(Engine& engine, UniqueFd socket)
      : engine_(engine), socket_(std::move(socket)) {}

  void Serve() {
    ::fcntl(socket_.get(), F_SETFL, 0);  // Blocking.
    const std::stop_callback on_close(engine_.leases().closed(),
                                      [this] { ::shutdown(socket_.get(), SHUT_RDWR); });
    for (auto request = ReceivePacket(socket_.get()); request.ok();
         request = ReceivePacket(socket_.get())) {
      if (const absl::Status status = Handle(request->text); !status.ok()) {
        SendPacket(socket_.get(), ErrorPacket(status)).IgnoreError();
      }
    }
  }

 private:
  absl::Status Handle(const std::string& request) {
    const auto [verb, argument] = SplitWord(request);
    const std::string ticket(argument);
    if (verb == "map") return Map(ticket);
    if (verb != "release") {
      return Error(Reason::kInvalidArgument,
                   R"(the request is not "map TICKET" or "release TICKET")");
    }
    if (mappings_.erase(ticket) == 0) engine_.leases().Redeem(ticket).IgnoreError();
    return SendPacket(socket_.get(), "ok");
  }

  absl::Status Map(const std::string& ticket) {
    RETURN_IF_ERROR(engine_.status());
    ASSIGN_OR_RETURN(Ticket mapping, engine_.leases().Redeem(ticket));
    std::size_t next = 0;
    do {
      std::vector<UniqueFd> descriptors;
      while (next < mapping->blocks().size() && descriptors.size() < kDescriptorsPerPacket) {
        ASSIGN_OR_RETURN(descriptors.emplace_back(), mapping->OpenBlock(next++));
      }
      RETURN_IF_ERROR(SendPacket(socket_.get(), "ok", descriptors));
    } while (next < mapping->blocks().size());
    mappings_.emplace(ticket, std::move(mapping));
    return absl::OkStatus();
  }

  Engine& engine_;
  const UniqueFd socket_;
  absl::flat_hash_map<std::string, Ticket> mappings_;
};

}  // namespace

void ServeDescriptors(Engine& engine, UniqueFd socket) {
  const auto connection = std::make_shared<DescriptorConnection>(engine, std::move(socket));
  const absl::Status started = engine.executor().Run([connection] { connection->Serve(); });
  if (!started.ok()) Log(Level::kWarning, "a mapping is held up: {}", MessageOf(started));
}

}  // namespace gpumemd::server
