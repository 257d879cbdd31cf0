#include "server/store/keeper_link.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <charconv>

#include "common/address.h"
#include "common/status.h"
#include "server/keeper/protocol.h"

namespace gpumemd::server {

absl::StatusOr<KeeperLink> KeeperLink::Connect(const std::string& path) {
  ASSIGN_OR_RETURN(const sockaddr_un address, UnixSocketAddress(path));
  UniqueFd socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const timeval timeout{.tv_sec = kTimeout.count()};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  if (TEMP_FAILURE_RETRY(::connect(socket.get(), generic, sizeof address)) != 0) {
    if (errno != ENOENT && errno != ECONNREFUSED) return SystemError("cannot connect");
    return Error(Reason::kUnreachable, "gpumemd-keeper is not running there");
  }
  RETURN_IF_ERROR(ExpectOwnUser(socket.get(), "the keeper"));
  KeeperLink link(std::move(socket));
  RETURN_IF_ERROR(link.Ask(keeper::kHello));
  return link;
}

bool KeeperLink::Alive() {
  // The keeper never speaks unasked.
  if (pollfd watched{socket_.get(), POLLIN}; socket_ && ::poll(&watched, 1, 0) > 0) socket_ = {};
  return static_cast<bool>(socket_);
}

absl::Status KeeperLink::Put(const std::string& key, std::span<const UniqueFd> descriptors) {
  while (!descriptors.empty()) {
    const std::size_t count = std::min(descriptors.size(), kDescriptorsPerPacket);
    RETURN_IF_ERROR(Ask("add", descriptors.first(count)));
    descriptors = descriptors.subspan(count);
  }
  return Ask("put " + key).status();
}

absl::Status KeeperLink::Remove(const std::string& key) { return Ask("remove " + key).status(); }

absl::StatusOr<std::vector<KeeperLink::Listed>> KeeperLink::List() {
  std::vector<Listed> records;
  while (true) {
    ASSIGN_OR_RETURN(const Packet reply,
                     Ask("next " + (records.empty() ? "" : records.back().key)));
    const auto [count, key] = SplitWord(SplitWord(reply.text).second);
    if (key.empty()) return records;
    records.push_back({std::string(key)});
    std::from_chars(count.data(), count.data() + count.size(), records.back().descriptors);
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
  const absl::Status sent = SendPacket(socket_.get(), request, descriptors);
  absl::StatusOr<Packet> reply = sent.ok() ? ReceivePacket(socket_.get()) : sent;
  if (reply.ok()) {
    RETURN_IF_ERROR(ErrorIn(*reply));
    return reply;
  }
  // A late reply would be taken for that of the next request.
  socket_ = {};
  const Reason reason = ReasonOf(reply.status());
  if (reason == Reason::kTimeout) return Error(reason, "it does not answer");
  return reason == Reason::kUnreachable ? Error(reason, "it has gone") : reply.status();
}

}  // namespace gpumemd::server
