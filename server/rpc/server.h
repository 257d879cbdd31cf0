#pragma once

#include <sys/types.h>

#include <memory>
#include <vector>

#include "server/rpc/endpoint.h"
#include "server/transfer/engine.h"

namespace gpumemd::server {

// Serves an engine, with gRPC's standard health and reflection services beside it.
class Server {
 public:
  // The engine and the endpoints must outlive the server. Unix sockets get `socket_mode`.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Engine& engine,
                                                       const std::vector<Endpoint>& endpoints,
                                                       mode_t socket_mode);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  // Closes the engine, and returns when no call is in progress.
  ~Server();

  // In the order of the endpoints, with the ports that were bound.
  const std::vector<Address>& addresses() const { return addresses_; }

 private:
  class Listener;

  explicit Server(Engine& engine);

  Engine& engine_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::vector<Address> addresses_;
};

}  // namespace gpumemd::server
