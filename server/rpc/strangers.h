#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "server/rpc/acceptor.h"

namespace gpumemd::server {

// Bounds the TCP connections on which no call has been authenticated yet. At the bound, the host
// with the most loses its oldest: a new client always gets in, and a flood harms only its sender.
// Thread-safe.
class Strangers {
 public:
  explicit Strangers(std::size_t limit) : limit_(limit) {}

  // Call before anyone else can close `socket`.
  void Add(int socket);
  // `peer` is as gRPC gives it, such as "ipv4:10.0.0.7:41234".
  void Admit(std::string_view peer);

  bool empty() const;
  // How many connections have been cut.
  std::uint64_t evictions() const;

 private:
  struct Connection {
    SocketWatch socket;
    std::uint64_t arrival;
  };
  // A host's numeric address and a port.
  using Peer = std::pair<std::string, std::string>;

  void MakeRoom();

  const std::size_t limit_;
  mutable std::mutex mutex_;
  std::multimap<Peer, Connection> connections_;  // Some may have closed.
  std::uint64_t arrivals_ = 0;
  std::uint64_t evictions_ = 0;
};

}  // namespace gpumemd::server
