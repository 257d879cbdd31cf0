#include "client/core/descriptor_client.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include "common/base/address.h"
#include "common/base/status.h"

namespace gpumemd::core {

StatusOr<UniqueFd> ConnectToDescriptorSocket(const std::string& grpc_path) {
  StatusOr<UniqueFd> socket = ConnectUnix(DescriptorSocketPath(grpc_path), SOCK_SEQPACKET);
  if (socket.ok()) return socket;
  return Error(Reason::kNotLocal,
               "mapping needs the descriptor socket beside the daemon's local socket; share their "
               "directory, not one file ({})",
               MessageOf(socket.status()));
}

StatusOr<std::shared_ptr<DescriptorClient>> DescriptorClient::Connect(
    const std::string& grpc_path, std::chrono::milliseconds timeout) {
  std::shared_ptr<DescriptorClient> client(new DescriptorClient(grpc_path, timeout));
  RETURN_IF_ERROR(client->Open());
  return client;
}

Status DescriptorClient::Open() {
  ASSIGN_OR_RETURN(UniqueFd socket, ConnectToDescriptorSocket(grpc_path_));
  const timeval limit{timeout_.count() / 1000, timeout_.count() % 1000 * 1000};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  socket_.emplace(std::move(socket));
  lock_file_.reset();
  broken_ = false;
  return OkStatus();
}

bool DescriptorClient::ReopenAfter(const Status& failure) {
  return ReasonOf(failure) == Reason::kUnreachable && mapped_.empty() && Open().ok();
}

StatusOr<Packet> DescriptorClient::Request(const std::string& text) {
  if (broken_) return Error(Reason::kUnreachable, "the descriptor socket stopped answering");
  RETURN_IF_ERROR(SendPacket(socket_->get(), text));
  return Receive();
}

StatusOr<Packet> DescriptorClient::Receive() {
  StatusOr<Packet> packet = ReceivePacket(socket_->get());
  broken_ = !packet.ok();
  if (packet.ok()) RETURN_IF_ERROR(ErrorIn(*packet));
  return packet;
}

Status DescriptorClient::Map(const ExportResponse& offer,
                             const std::function<Status(std::size_t, int)>& use) {
  const std::lock_guard lock(mutex_);
  StatusOr<Packet> packet = StartMapping(offer);
  if (ReopenAfter(packet.status())) packet = StartMapping(offer);
  RETURN_IF_ERROR(packet);
  mapped_.emplace(offer.ticket, offer.lock_offset);

  // The reply is read to its end even after `use` has failed.
  const std::size_t count = offer.blocks.size();
  Status status;
  for (std::size_t index = 0; packet.ok(); packet = Receive()) {
    for (const UniqueFd& descriptor : packet->descriptors) {
      if (status.ok() && index < count) status = use(index, descriptor.get());
      ++index;
    }
    if (index >= count) return status;
    packet->descriptors.clear();  // Before the next ones arrive.
  }
  return packet.status();
}

StatusOr<Packet> DescriptorClient::StartMapping(const ExportResponse& offer) {
  if (offer.lock_offset != 0 && !lock_file_) RETURN_IF_ERROR(FetchLockFile(offer.ticket));
  RETURN_IF_ERROR(SetLock(offer.lock_offset, /*locked=*/true));
  StatusOr<Packet> first = Request("map " + offer.ticket);
  if (!first.ok()) SetLock(offer.lock_offset, /*locked=*/false).IgnoreError();
  return first;
}

Status DescriptorClient::FetchLockFile(const std::string& ticket) {
  ASSIGN_OR_RETURN(Packet reply, Request("locks " + ticket));
  if (reply.descriptors.empty()) return Error(Reason::kUnknown, "the daemon sent no lock file");
  lock_file_.emplace(std::move(reply.descriptors.front()));
  return OkStatus();
}

Status DescriptorClient::SetLock(std::uint64_t offset, bool locked) const {
  if (offset == 0) return OkStatus();
  struct flock range{.l_type = F_UNLCK, .l_start = static_cast<off_t>(offset), .l_len = 1};
  if (locked) range.l_type = F_RDLCK;
  if (::fcntl(lock_file_->get(), F_OFD_SETLK, &range) == 0) return OkStatus();
  return SystemError("cannot lock the mapping's byte of the daemon's lock file");
}

void DescriptorClient::Release(const std::string& ticket) {
  const std::lock_guard lock(mutex_);
  const auto mapping = mapped_.extract(ticket);
  if (mapping) SetLock(mapping.mapped(), /*locked=*/false).IgnoreError();
  Status status = SendRelease(ticket);
  // A mapping ends with its connection, but a ticket would stay with the lease.
  if (!mapping && ReopenAfter(status)) status = SendRelease(ticket);
  if (!status.ok()) broken_ = true;
}

Status DescriptorClient::SendRelease(const std::string& ticket) {
  const auto timeout = std::min<std::chrono::milliseconds>(timeout_, std::chrono::seconds(5));
  // Sent even if replies are out of step: the daemon still takes requests in order.
  RETURN_IF_ERROR(SendPacket(socket_->get(), "release " + ticket));
  pollfd reply{.fd = socket_->get(), .events = POLLIN};
  if (broken_ || TEMP_FAILURE_RETRY(::poll(&reply, 1, static_cast<int>(timeout.count()))) != 1) {
    return Error(Reason::kTimeout, "the descriptor socket stopped answering");
  }
  return ReceivePacket(socket_->get()).status();
}

}  // namespace gpumemd::core
