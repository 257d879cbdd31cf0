#include "server/transport/grpc/health.h"

#include "grpc/health/v1/health.grpc.pb.h"
#include "server/engine/engine.h"
#include "server/transport/grpc/context.h"

namespace gpumemd::server {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

class HealthService final : public grpc::health::v1::Health::Service {
 public:
  explicit HealthService(Engine& engine) : engine_(engine) {}

  grpc::Status Check(grpc::ServerContext*, const HealthCheckRequest* request,
                     HealthCheckResponse* response) override {
    *response = Report(*request);
    if (response->status() != HealthCheckResponse::SERVICE_UNKNOWN) return grpc::Status::OK;
    return {grpc::StatusCode::NOT_FOUND, "there is no such service"};
  }

  // Health changes only once, and the daemon then exits.
  grpc::Status Watch(grpc::ServerContext* context, const HealthCheckRequest* request,
                     grpc::ServerWriter<HealthCheckResponse>* writer) override {
    const HealthCheckResponse first = Report(*request);
    writer->Write(first);
    GrpcContext call(*context);
    WaitWhileAttached(call, {}, [this] { return engine_.status().ok(); });
    if (const auto last = Report(*request); last.status() != first.status()) writer->Write(last);
    return call.Conclude(engine_.status());
  }

 private:
  HealthCheckResponse Report(const HealthCheckRequest& request) const {
    HealthCheckResponse response;
    if (!request.service().empty() && request.service() != "gpumemd.v1.DaemonService") {
      response.set_status(HealthCheckResponse::SERVICE_UNKNOWN);
    } else {
      response.set_status(engine_.status().ok() ? HealthCheckResponse::SERVING
                                                : HealthCheckResponse::NOT_SERVING);
    }
    return response;
  }

  Engine& engine_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeHealthService(Engine& engine) {
  return std::make_shared<HealthService>(engine);
}

}  // namespace gpumemd::server
