#pragma once

#include <memory>

namespace grpc {
class Service;
}

namespace gpumemd::server {

class Admission;

// `admission` must outlive it. Its handlers may block, as each call has a thread of its own.
std::shared_ptr<grpc::Service> MakeService(Admission& admission);

}  // namespace gpumemd::server
