#include "server/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/stat.h>

#include <functional>
#include <optional>

#include "common/status.h"
#include "common/wire/transport.h"
#include "server/rpc/service.h"

namespace gpumemd::server {

// One gRPC server for each address, since Unix and TCP peers need different settings.
class Server::Listener {
 public:
  explicit Listener(Engine& engine) : engine_(engine), service_(MakeService(engine)) {}
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener() {
    on_device_lost_.reset();
    // Long enough for interrupted calls to send their status.
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(100));
  }

  absl::StatusOr<Address> Start(const Address& address, mode_t socket_mode) {
    grpc::ServerBuilder builder;
    for (const auto& [name, value] : wire::TransportArguments(!address.is_unix())) {
      builder.AddChannelArgument(name, value);
    }
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetMaxReceiveMessageSize(kLimits.message_bytes);
    // With gRPC's default of two, threads are made and ended all the time when calls overlap.
    builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 32);
    builder.RegisterService(service_.get());
    int port = 0;
    builder.AddListeningPort(address.is_unix() ? address.ToGrpcTarget() : address.ToString(),
                             grpc::InsecureServerCredentials(), &port);

    const mode_t previous = ::umask(~socket_mode & ACCESSPERMS);
    server_ = builder.BuildAndStart();
    ::umask(previous);
    if (!server_) return Error(Reason::kSystemError, "cannot listen on {}", address.ToString());

    server_->GetHealthCheckService()->SetServingStatus("gpumemd.v1.DaemonService", true);
    on_device_lost_.emplace(engine_.device_lost(), [this] { ReportNotServing(); });
    return address.is_unix() ? address : address.WithPort(port);
  }

  void ReportNotServing() {
    if (server_) server_->GetHealthCheckService()->Shutdown();
  }

 private:
  Engine& engine_;
  std::shared_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<std::stop_callback<std::function<void()>>> on_device_lost_;
};

Server::Server(Engine& engine) : engine_(engine) {}

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Engine& engine,
                                                      const std::vector<Endpoint>& endpoints,
                                                      mode_t socket_mode) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  std::unique_ptr<Server> server(new Server(engine));
  for (const Endpoint& endpoint : endpoints) {
    Listener& listener = *server->listeners_.emplace_back(std::make_unique<Listener>(engine));
    ASSIGN_OR_RETURN(Address bound, listener.Start(endpoint.address(), socket_mode));
    server->addresses_.push_back(std::move(bound));
  }
  return server;
}

Server::~Server() {
  for (const auto& listener : listeners_) listener->ReportNotServing();
  engine_.Close();
}

}  // namespace gpumemd::server
