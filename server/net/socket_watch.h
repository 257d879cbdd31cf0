#pragma once

#include <sys/types.h>

#include <cstdint>

namespace gpumemd::server {

// Refers to a socket that another owns, and may close at any time.
class SocketWatch {
 public:
  explicit SocketWatch(int socket);

  bool IsOpen() const;
  // Shuts it down if it is open, which makes its owner close it.
  void Sever() const;
  // All the bytes that a TCP connection has received. Zero if it is closed, or the kernel does not
  // tell.
  std::uint64_t ReceivedBytes() const;

 private:
  int socket_;
  ino_t inode_;  // Tells whether the descriptor is still the same socket.
};

}  // namespace gpumemd::server
