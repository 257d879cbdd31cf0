#pragma once

#include <memory>

#include "server/transfer/engine.h"

namespace grpc {
class Service;
}

namespace gpumemd::server {

// `engine` must outlive these. Their handlers may block, as each call has a thread of its own.
std::shared_ptr<grpc::Service> MakeService(Engine& engine);
std::shared_ptr<grpc::Service> MakeHealthService(Engine& engine);

}  // namespace gpumemd::server
