#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <thread>
#include <vector>

namespace gpumemd::server {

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
  // By descriptor; the inode tells whether that is still the same socket.
  std::map<int, ino_t> accepted_;
  std::jthread thread_;
};

}  // namespace gpumemd::server
