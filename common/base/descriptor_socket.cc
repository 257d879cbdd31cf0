#include "common/base/descriptor_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "common/base/status.h"

namespace gpumemd {
namespace {

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(kDescriptorsPerPacket * sizeof(int))> bytes{};
};

Status SocketError(int error) {
  if (error == EAGAIN) {
    return Error(Reason::kTimeout, "the descriptor socket did not answer in time");
  }
  if (error == EPIPE || error == ECONNRESET) {
    return Error(Reason::kUnreachable, "the descriptor socket was closed");
  }
  return SystemError("cannot use the descriptor socket", error);
}

}  // namespace

Status SendPacket(int socket, std::string_view text, std::span<const UniqueFd> descriptors) {
  iovec data{const_cast<char*>(text.data()), text.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  ControlBuffer control;
  if (!descriptors.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size() * sizeof(int));
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    for (std::size_t i = 0; i < descriptors.size(); ++i) {
      const int descriptor = descriptors[i].get();
      std::memcpy(CMSG_DATA(header) + (i * sizeof descriptor), &descriptor, sizeof descriptor);
    }
  }
  if (TEMP_FAILURE_RETRY(::sendmsg(socket, &message, MSG_NOSIGNAL)) < 0) return SocketError(errno);
  return OkStatus();
}

bool AwaitPacket(int socket, std::chrono::milliseconds timeout) {
  pollfd readable{.fd = socket, .events = POLLIN};
  return ::poll(&readable, 1, static_cast<int>(timeout.count())) == 1;
}

StatusOr<Packet> ReceivePacket(int socket, int flags) {
  // Room for a token of 4 KiB, and a sequence.
  constexpr std::size_t kLongestText = 12 * 1024;
  std::array<char, kLongestText> text;
  Packet packet;
  iovec data{text.data(), text.size()};
  ControlBuffer control;
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  ssize_t size = 0;
  do {
    size = ::recvmsg(socket, &message, flags | MSG_CMSG_CLOEXEC);
    // A peer that left packets unread is reported once as a reset, ahead of what it had sent.
  } while (size < 0 && (errno == EINTR || errno == ECONNRESET));
  if (size < 0) return SocketError(errno);
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header; header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    for (std::size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(header) + at, sizeof descriptor);
      packet.descriptors.emplace_back(descriptor);
    }
  }
  if (size == 0) return SocketError(EPIPE);
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    return Error(Reason::kSystemError,
                 "file descriptors were lost on the way: this process has too many open files, or "
                 "a sandbox forbids passing them");
  }
  packet.text.assign(text.data(), size);
  return packet;
}

std::string ErrorPacket(const Status& status) {
  return Format("error {} {}", ReasonName(ReasonOf(status)), MessageOf(status));
}

Status ErrorIn(const Packet& reply) {
  const auto [verdict, rest] = SplitWord(reply.text);
  if (verdict == "ok") return OkStatus();
  const auto [reason, message] = SplitWord(rest);
  return MakeError(ParseReason(reason), message);
}

pid_t PeerProcess(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  return credentials.pid;
}

Status ExpectOwnUser(int socket, std::string_view peer) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0) {
    return SocketError(errno);
  }
  if (credentials.uid == ::geteuid()) return OkStatus();
  return Error(Reason::kPermissionDenied, "{} must run as user {}, not {}", peer, ::geteuid(),
               credentials.uid);
}

}  // namespace gpumemd
