#include "server/net/silent_connections.h"

#include <algorithm>
#include <map>

namespace gpumemd::server {

void SilentConnections::Add(UniqueFd socket, pid_t peer, const std::function<void(int)>& serve) {
  if (connections_.size() >= limit_) {
    std::map<pid_t, std::size_t> counts;
    for (const Connection& connection : connections_) ++counts[connection.peer];
    connections_.erase(std::ranges::max_element(
        connections_, {},
        [&counts](const Connection& connection) { return counts[connection.peer]; }));
  }
  connections_.push_back({std::move(socket), peer, &serve, Clock::now() + kLifetime});
}

int SilentConnections::AppendWaits(std::vector<pollfd>& waits) const {
  if (connections_.empty()) return -1;
  for (const Connection& connection : connections_) {
    waits.push_back({.fd = connection.socket.get(), .events = POLLIN});
  }
  const auto left =
      std::chrono::ceil<std::chrono::milliseconds>(connections_.front().expiry - Clock::now());
  return std::max(static_cast<int>(left.count()), 0);
}

void SilentConnections::Dispatch(std::span<const pollfd> waits) {
  const Clock::time_point now = Clock::now();
  auto connection = connections_.begin();
  for (const pollfd& wait : waits) {
    // One that has hung up has nobody to answer.
    if (wait.revents == POLLIN) (*connection->serve)(connection->socket.release());
    const bool stays = wait.revents == 0 && now < connection->expiry;
    connection = stays ? std::next(connection) : connections_.erase(connection);
  }
}

}  // namespace gpumemd::server
