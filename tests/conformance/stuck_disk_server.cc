#include "tests/conformance/stuck_disk_server.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <stdexcept>
#include <thread>

#include "gpumemd/v1/service.grpc.pb.h"

namespace gpumemd {

class StuckDiskServer::Service final : public v1::DaemonService::Service {
 public:
  explicit Service(std::chrono::milliseconds waiting_time) : waiting_time_(waiting_time) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    if (!server_) throw std::runtime_error("cannot listen on a loopback port");
  }

  int port() const { return port_; }

  grpc::Status GetInfo(grpc::ServerContext*, const v1::GetInfoRequest*,
                       v1::GetInfoResponse*) override {
    return grpc::Status::OK;
  }

  grpc::Status OpenLease(grpc::ServerContext*, const v1::OpenLeaseRequest*,
                         v1::OpenLeaseResponse* response) override {
    response->set_token("token");
    response->set_ttl_ms(600'000);
    return grpc::Status::OK;
  }

  grpc::Status Batch(grpc::ServerContext*, const v1::BatchRequest*, v1::BatchResponse*) override {
    return grpc::Status::OK;
  }

  grpc::Status Load(grpc::ServerContext*, const v1::LoadRequest*,
                    grpc::ServerWriter<v1::LoadResponse>* writer) override {
    const auto turn = std::chrono::steady_clock::now() + waiting_time_;
    v1::LoadResponse message;
    message.set_total_bytes(9);
    do {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      message.set_waiting(std::chrono::steady_clock::now() < turn);
      message.set_done_bytes(message.waiting() ? 0 : 5);
    } while (writer->Write(message));
    return grpc::Status::CANCELLED;
  }

 private:
  const std::chrono::milliseconds waiting_time_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

StuckDiskServer::StuckDiskServer(std::chrono::milliseconds waiting_time)
    : service_(std::make_unique<Service>(waiting_time)) {}

StuckDiskServer::~StuckDiskServer() = default;

std::string StuckDiskServer::address() const {
  return "127.0.0.1:" + std::to_string(service_->port());
}

}  // namespace gpumemd
