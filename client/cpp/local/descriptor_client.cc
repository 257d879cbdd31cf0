#include "client/cpp/local/descriptor_client.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include "common/address.h"
#include "common/status.h"

namespace gpumemd::internal {

absl::StatusOr<std::shared_ptr<DescriptorClient>> DescriptorClient::Connect(
    const std::string& grpc_path, std::chrono::milliseconds timeout) {
  std::shared_ptr<DescriptorClient> client(
      new DescriptorClient(DescriptorSocketPath(grpc_path), timeout));
  if (const absl::Status opened = client->Open(); !opened.ok()) {
    return Error(
        Reason::kNotLocal,
        "mapping needs the descriptor socket beside the daemon's local socket; share their "
        "folder, not one file ({})",
        MessageOf(opened));
  }
  return client;
}

absl::Status DescriptorClient::Open() {
  ASSIGN_OR_RETURN(UniqueFd socket, ConnectUnix(path_, SOCK_SEQPACKET));
  const timeval limit{timeout_.count() / 1000, timeout_.count() % 1000 * 1000};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  socket_.emplace(std::move(socket));
  lock_file_.reset();
  broken_ = false;
  return absl::OkStatus();
}

bool DescriptorClient::ReopenAfter(const absl::Status& failure) {
  return ReasonOf(failure) == Reason::kUnreachable && mapped_.empty() && Open().ok();
}

absl::StatusOr<Packet> DescriptorClient::Request(const std::string& text) {
  if (broken_) return Error(Reason::kUnreachable, "the descriptor socket stopped answering");
  RETURN_IF_ERROR(SendPacket(socket_->get(), text));
  return Receive();
}

absl::StatusOr<Packet> DescriptorClient::Receive() {
  absl::StatusOr<Packet> packet = ReceivePacket(socket_->get());
  broken_ = !packet.ok();
  if (packet.ok()) RETURN_IF_ERROR(ErrorIn(*packet));
  return packet;
}

absl::Status DescriptorClient::Map(const v1::ExportResponse& offer,
                                   absl::FunctionRef<absl::Status(std::size_t, int)> use) {
  const std::lock_guard lock(mutex_);
  absl::StatusOr<Packet> packet = StartMapping(offer);
  if (ReopenAfter(packet.status())) packet = StartMapping(offer);
  RETURN_IF_ERROR(packet);
  mapped_.emplace(offer.ticket(), offer.lock_offset());

  // The reply is read to its end even after `use` has failed.
  const std::size_t count = offer.blocks_size();
  absl::Status status;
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

absl::StatusOr<Packet> DescriptorClient::StartMapping(const v1::ExportResponse& offer) {
  if (offer.lock_offset() != 0 && !lock_file_) RETURN_IF_ERROR(FetchLockFile(offer.ticket()));
  RETURN_IF_ERROR(SetLock(offer.lock_offset(), /*locked=*/true));
  absl::StatusOr<Packet> first = Request("map " + offer.ticket());
  if (!first.ok()) SetLock(offer.lock_offset(), /*locked=*/false).IgnoreError();
  return first;
}

absl::Status DescriptorClient::FetchLockFile(const std::string& ticket) {
  ASSIGN_OR_RETURN(Packet reply, Request("locks " + ticket));
  if (reply.descriptors.empty()) return Error(Reason::kUnknown, "the daemon sent no lock file");
  lock_file_.emplace(std::move(reply.descriptors.front()));
  return absl::OkStatus();
}

absl::Status DescriptorClient::SetLock(std::uint64_t offset, bool locked) const {
  if (offset == 0) return absl::OkStatus();
  struct flock range{.l_type = F_UNLCK, .l_start = static_cast<off_t>(offset), .l_len = 1};
  if (locked) range.l_type = F_RDLCK;
  if (::fcntl(lock_file_->get(), F_OFD_SETLK, &range) == 0) return absl::OkStatus();
  return SystemError("cannot lock the mapping's byte of the daemon's lock file");
}

void DescriptorClient::Release(const std::string& ticket, std::chrono::milliseconds timeout) {
  if (inherited()) return;
  const std::lock_guard lock(mutex_);
  const auto mapping = mapped_.extract(ticket);
  if (mapping) SetLock(mapping.mapped(), /*locked=*/false).IgnoreError();
  absl::Status status = SendRelease(ticket, timeout);
  // A mapping ends with its connection, but a ticket would stay with the lease.
  if (!mapping && ReopenAfter(status)) status = SendRelease(ticket, timeout);
  if (!status.ok()) broken_ = true;
}

absl::Status DescriptorClient::SendRelease(const std::string& ticket,
                                           std::chrono::milliseconds timeout) {
  // Sent even if replies are out of step: the daemon still takes requests in order.
  RETURN_IF_ERROR(SendPacket(socket_->get(), "release " + ticket));
  pollfd reply{.fd = socket_->get(), .events = POLLIN};
  if (broken_ || TEMP_FAILURE_RETRY(::poll(&reply, 1, static_cast<int>(timeout.count()))) != 1) {
    return Error(Reason::kTimeout, "the descriptor socket stopped answering");
  }
  return ReceivePacket(socket_->get()).status();
}

}  // namespace gpumemd::internal
