#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <thread>
#include <vector>

namespace gpumemd::server {

// Refers to a socket that another owns, and may close at any time.
class SocketWatch {
 public:
  explicit SocketWatch(int socket);

  bool IsOpen() const;
  // Shuts it down if it is open, which makes its owner close it.
  void Sever() const;

 private:
  int socket_;
  ino_t inode_;  // Tells whether the descriptor is still the same socket.
};

// A thread that accepts connections.
class Acceptor {
 public:
  struct Source {
    int listener;  // Non-blocking; must outlive the acceptor.
    // Takes over an accepted, non-blocking socket.
    std::function<void(int socket)> serve;
  };

  explicit Acceptor(std::vector<Source> sources);

  // Refuses connections from now on.
  void Stop() { thread_ = {}; }
  // After Stop: shuts down the accepted sockets that are still open, whoever owns them now.
  void SeverAll() const;

 private:
  void Run(const std::stop_token& stop);

  const std::vector<Source> sources_;
  std::map<int, SocketWatch> accepted_;  // By descriptor.
  std::jthread thread_;
};

}  // namespace gpumemd::server
