#pragma once

#include <compare>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "server/net/socket_watch.h"

namespace gpumemd::server {

// The other end of a TCP connection, in one spelling.
struct TcpPeer {
  // None if the connection has gone.
  static std::optional<TcpPeer> OfSocket(int socket);
  // From CallContext::Peer.
  static TcpPeer Parse(std::string_view text);

  auto operator<=>(const TcpPeer&) const = default;

  std::string host;
  std::string port;
};

// Finds the socket that a call came on, which gRPC does not tell. Thread-safe.
class TcpConnections {
 public:
  // Call before anyone else can close `socket`.
  void Add(const TcpPeer& peer, int socket);
  std::optional<SocketWatch> Find(const TcpPeer& peer) const;

 private:
  mutable std::mutex mutex_;                // Guards what follows.
  std::map<TcpPeer, SocketWatch> sockets_;  // Some may have closed.
  std::size_t sweep_at_ = 0;
};

}  // namespace gpumemd::server
