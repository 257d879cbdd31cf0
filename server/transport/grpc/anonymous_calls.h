#pragma once

#include <grpcpp/support/server_interceptor.h>

#include <cstddef>
#include <memory>

namespace gpumemd::server {

// Calls to the health and reflection services need no credentials, and each holds a thread for as
// long as its client likes. This ends the oldest whenever more than `limit` are in progress.
std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> LimitAnonymousCalls(
    std::size_t limit);

}  // namespace gpumemd::server
