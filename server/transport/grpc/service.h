#pragma once

#include <memory>

namespace grpc {
class Service;
}

namespace gpumemd::server {

class Dispatcher;
class TcpConnections;

// Both must outlive it. Its handlers may block, as each call has a thread of its own.
std::shared_ptr<grpc::Service> MakeService(Dispatcher& dispatcher,
                                           const TcpConnections& connections);

}  // namespace gpumemd::server
