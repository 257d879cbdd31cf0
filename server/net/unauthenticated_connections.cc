#include "server/net/unauthenticated_connections.h"

#include <algorithm>

namespace gpumemd::server {

void UnauthenticatedConnections::Add(const TcpPeer& peer, int socket) {
  const std::lock_guard lock(mutex_);
  if (connections_.size() >= limit_) MakeRoom();
  connections_.emplace(peer, Connection{SocketWatch(socket), arrivals_++});
  empty_ = false;
}

void UnauthenticatedConnections::Admit(const TcpPeer& peer) {
  const std::lock_guard lock(mutex_);
  connections_.erase(peer);
  empty_ = connections_.empty();
}

std::uint64_t UnauthenticatedConnections::evictions() const {
  const std::lock_guard lock(mutex_);
  return evictions_;
}

void UnauthenticatedConnections::MakeRoom() {
  std::erase_if(connections_, [](const auto& entry) { return !entry.second.socket.IsOpen(); });
  if (connections_.size() < limit_) return;
  std::map<std::string_view, std::int64_t> counts;
  for (const auto& [peer, connection] : connections_) ++counts[peer.host];
  const auto victim = std::ranges::min_element(connections_, {}, [&](const auto& entry) {
    return std::pair(-counts[entry.first.host], entry.second.arrival);
  });
  victim->second.socket.Sever();
  connections_.erase(victim);
  ++evictions_;
}

}  // namespace gpumemd::server
