#pragma once

#include <memory>

namespace grpc {
class Service;
}

namespace gpumemd::server {

class Engine;

// gRPC's standard health service. `engine` must outlive it.
std::shared_ptr<grpc::Service> MakeHealthService(Engine& engine);

}  // namespace gpumemd::server
