#pragma once

#include <memory>
#include <vector>

#include "server/rpc/listener.h"
#include "server/transfer/engine.h"

namespace gpumemd::server {

// Serves an engine, with gRPC's standard health and reflection services beside it.
class Server {
 public:
  // The engine and the listeners must outlive the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(
      Engine& engine, const std::vector<std::unique_ptr<Listener>>& listeners);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  // Closes the engine, and returns when no call is in progress.
  ~Server();

 private:
  struct Parts;

  Server(Engine& engine, std::unique_ptr<Parts> parts);

  Engine& engine_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace gpumemd::server
