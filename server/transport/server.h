#pragma once

#include <memory>
#include <vector>

#include "server/auth/authenticator.h"
#include "server/engine/engine.h"
#include "server/net/listener.h"

namespace gpumemd::server {

class Metrics;

struct Listeners {
  std::vector<std::unique_ptr<Listener>> service;
  // Answers only health checks, and without TLS, which Kubernetes' probes do not speak. May be
  // null.
  std::unique_ptr<Listener> health;
};

// Serves an engine, with gRPC's standard health and reflection services beside it.
class Server {
 public:
  // All arguments must outlive the server. `metrics` may be null.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Engine& engine, const Listeners& listeners,
                                                       Authenticator& authenticator,
                                                       Metrics* metrics);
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
