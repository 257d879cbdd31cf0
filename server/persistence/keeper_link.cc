#include "server/persistence/keeper_link.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "common/base/address.h"
#include "common/status.h"
#include "server/keeper/protocol.h"

namespace gpumemd::server {

namespace {

void SetTimeouts(const UniqueFd& socket) {
  const timeval timeout{.tv_sec = KeeperLink::kTimeout.count()};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
}

}  // namespace

absl::StatusOr<KeeperLink> KeeperLink::Connect(const std::string& path) {
  ASSIGN_OR_RETURN(const sockaddr_un address, UnixSocketAddress(path));
  UniqueFd socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  SetTimeouts(socket);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  if (TEMP_FAILURE_RETRY(::connect(socket.get(), generic, sizeof address)) != 0) {
    if (errno != ENOENT && errno != ECONNREFUSED) return SystemError("cannot connect");
    return Error(Reason::kUnreachable, "gpumemd-keeper is not running there");
  }
  RETURN_IF_ERROR(ExpectOwnUser(socket.get(), "the keeper"));
  return Greet(std::move(socket), {});
}

absl::StatusOr<KeeperLink> KeeperLink::Greet(UniqueFd socket,
                                             std::span<const UniqueFd> credentials) {
  ::fcntl(socket.get(), F_SETFL, 0);  // Blocking.
  SetTimeouts(socket);
  KeeperLink link(std::move(socket));
  RETURN_IF_ERROR(link.Ask(keeper::kHello, credentials));
  return link;
}

bool KeeperLink::Alive() {
  // The keeper never speaks unasked.
  for (pollfd watched{socket_.get(), POLLIN}; socket_ && ::poll(&watched, 1, 0) > 0;) {
    if (silent() && ReceivePacket(socket_.get()).ok()) {
      --unanswered_;
    } else {
      socket_ = {};
    }
  }
  return static_cast<bool>(socket_);
}

absl::StatusOr<bool> KeeperLink::Put(const std::string& key,
                                     std::span<const UniqueFd> descriptors) {
  for (auto rest = descriptors; !rest.empty();) {
    const std::size_t count = std::min(rest.size(), kDescriptorsPerPacket);
    RETURN_IF_ERROR(Tell("add", rest.first(count)));
    rest = rest.subspan(count);
  }
  if (silent()) return Tell(fmt::format("commit {} {}", descriptors.size(), key));
  ASSIGN_OR_RETURN(const bool confirmed, Tell("put " + key));
  // If the keeper went on to refuse an unanswered "put", it would be left with the old record.
  return confirmed ? true : Put(key, descriptors);
}

absl::StatusOr<bool> KeeperLink::Remove(const std::string& key) { return Tell("remove " + key); }

absl::StatusOr<std::uint64_t> KeeperLink::Capacity() {
  ASSIGN_OR_RETURN(const Packet reply, Ask("capacity"));
  return ParseNumber(SplitWord(reply.text).second).value_or(0);
}

absl::StatusOr<std::vector<KeeperLink::Listed>> KeeperLink::List() {
  std::vector<Listed> records;
  while (true) {
    ASSIGN_OR_RETURN(const Packet reply,
                     Ask("next " + (records.empty() ? "" : records.back().key)));
    const auto [count, key] = SplitWord(SplitWord(reply.text).second);
    if (key.empty()) return records;
    records.push_back({std::string(key), ParseNumber(count).value_or(0)});
  }
}

absl::StatusOr<std::vector<UniqueFd>> KeeperLink::Get(const Listed& record) {
  std::vector<UniqueFd> descriptors;
  do {
    ASSIGN_OR_RETURN(Packet reply, Ask(fmt::format("get {} {}", descriptors.size(), record.key)));
    if (reply.descriptors.empty()) return Error(Reason::kBadFile, "the keeper sent no descriptor");
    std::ranges::move(reply.descriptors, std::back_inserter(descriptors));
  } while (descriptors.size() < record.descriptors);
  return descriptors;
}

absl::StatusOr<Packet> KeeperLink::Ask(std::string_view request,
                                       std::span<const UniqueFd> descriptors) {
  if (const absl::Status sent = SendPacket(socket_.get(), request, descriptors); !sent.ok()) {
    return Disconnect(sent);
  }
  if (!silent()) {
    absl::StatusOr<Packet> reply = ReceivePacket(socket_.get());
    if (reply.ok()) {
      RETURN_IF_ERROR(ErrorIn(*reply));
      return reply;
    }
    if (ReasonOf(reply.status()) != Reason::kTimeout) return Disconnect(reply.status());
  }
  ++unanswered_;
  return Error(Reason::kTimeout, "it does not answer");
}

absl::StatusOr<bool> KeeperLink::Tell(std::string_view request,
                                      std::span<const UniqueFd> descriptors) {
  const absl::Status status = Ask(request, descriptors).status();
  if (ReasonOf(status) != Reason::kTimeout) RETURN_IF_ERROR(status);
  return status.ok();
}

absl::Status KeeperLink::Disconnect(const absl::Status& cause) {
  socket_ = {};
  if (ReasonOf(cause) == Reason::kUnreachable) return Error(Reason::kUnreachable, "it has gone");
  if (ReasonOf(cause) != Reason::kTimeout) return cause;
  return Error(Reason::kBusy, "it does not answer, and no more changes can wait for it");
}

}  // namespace gpumemd::server
