#pragma once

#include <poll.h>
#include <sys/types.h>

#include <chrono>
#include <functional>
#include <list>
#include <span>
#include <vector>

#include "common/base/unique_fd.h"

namespace gpumemd::server {

// Holds Unix connections until they send something, so that silent ones cost only a descriptor, and
// that not for long. At the limit, the process with the most loses its oldest. Not thread-safe.
class SilentConnections {
 public:
  static constexpr std::chrono::seconds kLifetime{20};

  explicit SilentConnections(std::size_t limit) : limit_(limit) {}

  // `serve` takes over the socket, and must outlive this.
  void Add(UniqueFd socket, pid_t peer, const std::function<void(int)>& serve);

  // Appends one for each connection. Returns the timeout for poll.
  int AppendWaits(std::vector<pollfd>& waits) const;
  // Takes those waits after the poll. Serves the connections that spoke, and closes the expired.
  void Dispatch(std::span<const pollfd> waits);

 private:
  using Clock = std::chrono::steady_clock;

  struct Connection {
    UniqueFd socket;
    pid_t peer;
    const std::function<void(int)>* serve;
    Clock::time_point expiry;
  };

  const std::size_t limit_;
  std::list<Connection> connections_;  // Oldest first.
};

}  // namespace gpumemd::server
