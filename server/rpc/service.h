#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string_view>

#include "server/transfer/engine.h"

namespace grpc {
class ServerContext;
class Service;
}  // namespace grpc

namespace gpumemd::server {

// What happens around every call of the daemon's service. Both are called from many threads.
struct Hooks {
  // Whom the call's credentials make the caller. An error is the call's result.
  std::function<absl::StatusOr<std::shared_ptr<const Principal>>(const grpc::ServerContext&)>
      identify = [everyone = std::make_shared<const Principal>()](const auto&) { return everyone; };
  // Told of each call that has finished, if set. `method` is a constant, such as "Allocate".
  std::function<void(std::string_view method, const absl::Status&, std::chrono::nanoseconds)>
      observe = nullptr;
};

// `engine` must outlive these. Their handlers may block, as each call has a thread of its own.
std::shared_ptr<grpc::Service> MakeService(Engine& engine, Hooks hooks = {});
std::shared_ptr<grpc::Service> MakeHealthService(Engine& engine);

}  // namespace gpumemd::server
