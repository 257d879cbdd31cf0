#pragma once

#include <memory>

#include "server/transfer/engine.h"

namespace grpc {
class Service;
}

namespace gpumemd::server {

// The gRPC service over `engine`, which must outlive it. Its handlers may block, and each runs on
// a thread of its own.
std::shared_ptr<grpc::Service> MakeService(Engine& engine);

}  // namespace gpumemd::server
