#include "client/core/descriptor_client.h"

#include <fcntl.h>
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
  socket_.emplace(std::move(socket));
  lock_file_.reset();
  broken_ = false;
  return OkStatus();
}

bool DescriptorClient::ReopenAfter(const Status& failure) {
  return ReasonOf(failure) == Reason::kUnreachable && mapped_.empty() && Open().ok();
}

StatusOr<Packet> DescriptorClient::Request(const std::string& text, const StopCheck& check_stop) {
  if (broken_) return Error(Reason::kUnreachable, "the descriptor socket stopped answering");
  RETURN_IF_ERROR(SendPacket(socket_->get(), text));
  return Receive(timeout_, check_stop);
}

StatusOr<Packet> DescriptorClient::Receive(std::chrono::milliseconds timeout,
                                           const StopCheck& check_stop) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  StatusOr<Packet> packet = [&]() -> StatusOr<Packet> {
    while (!AwaitPacket(socket_->get(), kPollInterval)) {
      if (std::chrono::steady_clock::now() >= deadline) {
        return Error(Reason::kTimeout, "the descriptor socket did not answer in time");
      }
      if (check_stop) RETURN_IF_ERROR(check_stop());
    }
    return ReceivePacket(socket_->get());
  }();
  if (!packet.ok()) broken_ = true;
  if (packet.ok()) RETURN_IF_ERROR(ErrorIn(*packet));
  return packet;
}

Status DescriptorClient::Map(const ExportResponse& offer, const StopCheck& check_stop,
                             const std::function<Status(std::size_t, int)>& use) {
  const std::lock_guard lock(mutex_);
  StatusOr<Packet> packet = StartMapping(offer, check_stop);
  if (ReopenAfter(packet.status())) packet = StartMapping(offer, check_stop);
  RETURN_IF_ERROR(packet);
  mapped_.emplace(offer.ticket, offer.lock_offset);

  // The reply is read to its end even after `use` has failed.
  const std::size_t count = offer.blocks.size();
  Status status;
  for (std::size_t index = 0; packet.ok(); packet = Receive(timeout_, check_stop)) {
    for (const UniqueFd& descriptor : packet->descriptors) {
      if (status.ok() && index < count) status = use(index, descriptor.get());
      ++index;
    }
    if (index >= count) return status;
    packet->descriptors.clear();  // Before the next ones arrive.
  }
  // Unlock now and not at Release, as the daemon may give this byte to another ticket.
  SetLock(std::exchange(mapped_.at(offer.ticket), 0), /*locked=*/false).IgnoreError();
  return packet.status();
}

StatusOr<Packet> DescriptorClient::StartMapping(const ExportResponse& offer,
                                                const StopCheck& check_stop) {
  if (offer.lock_offset != 0 && !lock_file_) {
    RETURN_IF_ERROR(FetchLockFile(offer.ticket, check_stop));
  }
  RETURN_IF_ERROR(SetLock(offer.lock_offset, /*locked=*/true));
  StatusOr<Packet> first = Request("map " + offer.ticket, check_stop);
  if (!first.ok()) SetLock(offer.lock_offset, /*locked=*/false).IgnoreError();
  return first;
}

Status DescriptorClient::FetchLockFile(const std::string& ticket, const StopCheck& check_stop) {
  ASSIGN_OR_RETURN(Packet reply, Request("locks " + ticket, check_stop));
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
  const Status status = SendRelease(ticket);
  // A mapping ends with its connection, but a ticket would stay with the lease.
  if (!mapping && ReopenAfter(status)) SendRelease(ticket).IgnoreError();
}

Status DescriptorClient::SendRelease(const std::string& ticket) {
  // A broken connection still carries requests, but only while its stale replies are being read.
  while (broken_ && AwaitPacket(socket_->get(), {}) && ReceivePacket(socket_->get()).ok()) {
  }
  Status sent = SendPacket(socket_->get(), "release " + ticket);
  if (!sent.ok()) broken_ = true;
  if (broken_) return sent;
  return Receive(std::min<std::chrono::milliseconds>(timeout_, std::chrono::seconds(5)), {})
      .status();
}

}  // namespace gpumemd::core
