#include "server/rpc/strangers.h"

#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

namespace gpumemd::server {
namespace {

// Gives one spelling to "[::1]", "%5B::1%5D" and "::1", and to "::ffff:10.0.0.7" and "10.0.0.7".
std::string PlainHost(std::string_view host) {
  for (const std::string_view prefix : {"[", "%5B"}) {
    if (host.starts_with(prefix)) host.remove_prefix(prefix.size());
  }
  host = host.substr(0, host.find_first_of("%]"));
  if (host.find('.') != std::string_view::npos) host.remove_prefix(host.rfind(':') + 1);
  return std::string(host);
}

}  // namespace

void Strangers::Add(int socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getpeername(socket, address, &size) != 0) return;  // It has gone already.
  ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);

  const std::lock_guard lock(mutex_);
  if (connections_.size() >= limit_) MakeRoom();
  connections_.emplace(Peer(PlainHost(host.data()), port.data()),
                       Connection{SocketWatch(socket), arrivals_++});
}

void Strangers::Admit(std::string_view peer) {
  if (!peer.starts_with("ipv")) return;
  peer.remove_prefix(peer.find(':') + 1);
  const std::size_t colon = peer.rfind(':');
  const Peer key(PlainHost(peer.substr(0, colon)), peer.substr(colon + 1));
  const std::lock_guard lock(mutex_);
  connections_.erase(key);
}

bool Strangers::empty() const {
  const std::lock_guard lock(mutex_);
  return connections_.empty();
}

std::uint64_t Strangers::evictions() const {
  const std::lock_guard lock(mutex_);
  return evictions_;
}

void Strangers::MakeRoom() {
  std::erase_if(connections_, [](const auto& entry) { return !entry.second.socket.IsOpen(); });
  if (connections_.size() < limit_) return;
  std::map<std::string_view, std::int64_t> counts;
  for (const auto& [peer, connection] : connections_) ++counts[peer.first];
  const auto victim = std::ranges::min_element(connections_, {}, [&](const auto& entry) {
    return std::pair(-counts[entry.first.first], entry.second.arrival);
  });
  victim->second.socket.Sever();
  connections_.erase(victim);
  ++evictions_;
}

}  // namespace gpumemd::server
