#include "server/net/tcp_connections.h"

#include <netdb.h>
#include <sys/socket.h>

#include <array>

namespace gpumemd::server {
namespace {

// Gives one spelling to "[::1]" and "::1", and to "::ffff:10.0.0.7" and "10.0.0.7".
std::string PlainHost(std::string_view host) {
  if (host.starts_with('[')) host.remove_prefix(1);
  host = host.substr(0, host.find_first_of("%]"));
  if (host.find('.') != std::string_view::npos) host.remove_prefix(host.rfind(':') + 1);
  return std::string(host);
}

}  // namespace

std::optional<TcpPeer> TcpPeer::OfSocket(int socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getpeername(socket, address, &size) != 0) return std::nullopt;
  ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
  return TcpPeer{PlainHost(host.data()), port.data()};
}

TcpPeer TcpPeer::Parse(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  return {PlainHost(text.substr(0, colon)), std::string(text.substr(colon + 1))};
}

void TcpConnections::Add(const TcpPeer& peer, int socket) {
  const std::lock_guard lock(mutex_);
  if (sockets_.size() >= sweep_at_) {
    std::erase_if(sockets_, [](const auto& entry) { return !entry.second.IsOpen(); });
    sweep_at_ = 2 * sockets_.size();
  }
  sockets_.insert_or_assign(peer, SocketWatch(socket));
}

std::optional<SocketWatch> TcpConnections::Find(const TcpPeer& peer) const {
  const std::lock_guard lock(mutex_);
  const auto found = sockets_.find(peer);
  return found == sockets_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace gpumemd::server
