#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <thread>
#include <vector>

#include "server/net/silent_connections.h"
#include "server/net/socket_watch.h"

namespace gpumemd::server {

// The most TCP connections that may be unauthenticated, and also the most Unix connections that may
// be silent: 1024, or a quarter of the limit on open files if that is less.
std::size_t UnprovenConnectionLimit();

// A thread that accepts connections.
class Acceptor {
 public:
  struct Source {
    int listener;  // Non-blocking; must outlive the acceptor.
    bool is_unix;
    // Takes over an accepted, non-blocking socket; a Unix one only when it has something to read.
    std::function<void(int socket)> serve;
  };

  explicit Acceptor(std::vector<Source> sources);

  // Refuses connections from now on.
  void Stop() { thread_ = {}; }
  // After Stop: shuts down the accepted sockets that are still open, whoever owns them now.
  void SeverAll() const;

 private:
  struct Accepted {
    SocketWatch socket;
    pid_t peer;  // -1 over TCP.
  };

  void Run(const std::stop_token& stop);
  void Accept(const Source& source, SilentConnections& silent);
  // Whether `socket` is one too many from a process that has many, while descriptors are short.
  bool IsExcess(int socket, pid_t peer) const;

  const std::vector<Source> sources_;
  std::map<int, Accepted> accepted_;  // By descriptor.
  std::jthread thread_;
};

}  // namespace gpumemd::server
