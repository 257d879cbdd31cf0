#include "client/cpp/local/descriptor_client.h"

#include <poll.h>
#include <sys/socket.h>

#include "common/address.h"
#include "common/descriptor_socket.h"
#include "common/status.h"

namespace gpumemd::internal {

absl::StatusOr<std::shared_ptr<DescriptorClient>> DescriptorClient::Connect(
    const std::string& grpc_path, std::chrono::milliseconds timeout) {
  auto socket = ConnectUnix(DescriptorSocketPath(grpc_path), SOCK_SEQPACKET);
  if (!socket.ok()) {
    return Error(
        Reason::kNotLocal,
        "mapping needs the descriptor socket beside the daemon's local socket; share their "
        "folder, not one file ({})",
        MessageOf(socket.status()));
  }
  const timeval limit{timeout.count() / 1000, timeout.count() % 1000 * 1000};
  ::setsockopt(socket->get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  return std::make_shared<DescriptorClient>(*std::move(socket));
}

absl::Status DescriptorClient::Map(const std::string& ticket, std::size_t count,
                                   absl::FunctionRef<absl::Status(std::size_t, int)> use) {
  const std::lock_guard lock(mutex_);
  if (broken_) return Error(Reason::kUnreachable, "the descriptor socket stopped answering");
  RETURN_IF_ERROR(SendPacket(socket_.get(), "map " + ticket));
  // The reply is read to its end even after `use` has failed.
  absl::Status status;
  std::size_t index = 0;
  do {
    const absl::StatusOr<Packet> packet = ReceivePacket(socket_.get());
    broken_ = !packet.ok();
    RETURN_IF_ERROR(packet);
    RETURN_IF_ERROR(ErrorIn(*packet));
    for (const UniqueFd& descriptor : packet->descriptors) {
      if (status.ok() && index < count) status = use(index, descriptor.get());
      ++index;
    }
  } while (index < count);
  return status;
}

void DescriptorClient::Release(const std::string& ticket, std::chrono::milliseconds timeout) {
  if (inherited()) return;
  const std::lock_guard lock(mutex_);
  const bool sent = SendPacket(socket_.get(), "release " + ticket).ok();
  pollfd reply{.fd = socket_.get(), .events = POLLIN};
  broken_ = broken_ || !sent ||
            TEMP_FAILURE_RETRY(::poll(&reply, 1, static_cast<int>(timeout.count()))) != 1 ||
            !ReceivePacket(socket_.get()).ok();
}

}  // namespace gpumemd::internal
