// Where a daemon listens and a client connects.

#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "common/base/status.h"
#include "common/base/unique_fd.h"

namespace gpumemd {

class Address {
 public:
  // Reads "unix:PATH", a bare absolute path, "HOST:PORT" or "[IPV6]:PORT".
  static StatusOr<Address> Parse(std::string_view text);

  bool is_unix() const { return !path_.empty(); }
  // Whether the host is "localhost" or a loopback address in numbers. Resolves no name.
  bool is_loopback() const;
  // Absolute; empty for TCP.
  const std::string& path() const { return path_; }
  // Without brackets.
  const std::string& host() const { return host_; }
  std::uint16_t port() const { return port_; }

  Address WithPort(std::uint16_t port) const;
  // The form that Parse reads.
  std::string ToString() const;

 private:
  Address() = default;

  std::string path_;
  std::string host_;
  std::uint16_t port_ = 0;
};

// `address` is of IPv4 or IPv6.
bool IsLoopback(const sockaddr& address);

// The directory of this user's default socket: /run/gpumemd for root, else /tmp/gpumemd-UID.
std::string DefaultSocketDirectory();

// Whether `path` is a directory that belongs to this user and that nobody else can write to.
bool IsOwnDirectory(const std::string& path);

// $GPUMEMD_ADDRESS, else this user's default socket.
std::string DefaultListenAddress();

// $GPUMEMD_ADDRESS, else this user's default socket, unless only root's exists.
std::string DefaultConnectAddress();

// The absolute path in "PATH" or "unix:PATH".
StatusOr<std::string> SocketPathOf(std::string_view text);

StatusOr<sockaddr_un> UnixSocketAddress(const std::string& path);

// Connects a socket of `type`. The error tells a missing, a stale and a forbidden socket apart.
StatusOr<UniqueFd> ConnectUnix(const std::string& path, int type);

}  // namespace gpumemd
