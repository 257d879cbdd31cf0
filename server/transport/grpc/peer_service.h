#pragma once

#include <memory>

namespace grpc {
class Service;
}

namespace gpumemd::server {

class Dispatcher;

// Serves peer.proto. `dispatcher` must outlive it.
std::shared_ptr<grpc::Service> MakePeerService(Dispatcher& dispatcher);

}  // namespace gpumemd::server
