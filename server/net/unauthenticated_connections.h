#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>

#include "server/net/tcp_connections.h"

namespace gpumemd::server {

// Bounds the TCP connections on which no call has been authenticated yet. At the bound, the host
// with the most loses its oldest: a new client always gets in, and a flood harms only its sender.
// Thread-safe.
class UnauthenticatedConnections {
 public:
  explicit UnauthenticatedConnections(std::size_t limit) : limit_(limit) {}

  // Call before anyone else can close `socket`.
  void Add(const TcpPeer& peer, int socket);
  void Admit(const TcpPeer& peer);

  // Takes no lock, as every call asks.
  bool empty() const { return empty_; }
  // How many connections have been cut.
  std::uint64_t evictions() const;

 private:
  struct Connection {
    SocketWatch socket;
    std::uint64_t arrival;
  };

  void MakeRoom();

  const std::size_t limit_;
  std::atomic<bool> empty_ = true;
  mutable std::mutex mutex_;                        // Guards what follows.
  std::multimap<TcpPeer, Connection> connections_;  // Some may have closed.
  std::uint64_t arrivals_ = 0;
  std::uint64_t evictions_ = 0;
};

}  // namespace gpumemd::server
