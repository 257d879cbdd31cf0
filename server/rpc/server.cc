// There is one gRPC server, and all its methods are synchronous. gRPC lets one thread at a time
// poll for the whole process; a second server or a callback method brings threads that take turns
// at it, and each request that they read must wake another thread, which costs more than the call.
// More idle pollers than gRPC's default have the same effect.

#include "server/rpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/sleep.h"
#include "common/status.h"
#include "common/wire/transport.h"
#include "server/rpc/acceptor.h"
#include "server/rpc/descriptor_service.h"
#include "server/rpc/service.h"

namespace gpumemd::server {

struct Server::Parts {
  std::shared_ptr<grpc::Service> service;
  std::shared_ptr<grpc::Service> health;
  std::unique_ptr<grpc::Server> grpc;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> entrance;
  std::unique_ptr<Acceptor> acceptor;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(
    Engine& engine, const std::vector<std::unique_ptr<Listener>>& listeners) {
  auto parts = std::make_unique<Parts>(Parts{MakeService(engine), MakeHealthService(engine)});
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  for (const auto& [name, value] : wire::TransportArguments())
    builder.AddChannelArgument(name, value);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);  // The listeners see to that.
  builder.SetMaxReceiveMessageSize(kLimits.message_bytes);
  builder.RegisterService(parts->service.get()).RegisterService(parts->health.get());
  parts->entrance = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      grpc::InsecureServerCredentials());
  parts->grpc = builder.BuildAndStart();
  if (!parts->grpc) return Error(Reason::kSystemError, "gRPC failed to start");

  std::vector<Acceptor::Source> sources;
  for (const auto& listener : listeners) {
    for (const UniqueFd& socket : listener->sockets()) {
      sources.push_back(
          {socket.get(), [entrance = parts->entrance.get()](int accepted) {
             grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection{
                 .fd = accepted};
             entrance->HandleNewConnection(&connection);
           }});
    }
    if (const UniqueFd& socket = listener->descriptor_socket()) {
      sources.push_back({socket.get(), [&engine](int accepted) {
                           ServeDescriptors(engine, UniqueFd(accepted));
                         }});
    }
  }
  parts->acceptor = std::make_unique<Acceptor>(std::move(sources));
  return std::unique_ptr<Server>(new Server(engine, std::move(parts)));
}

Server::Server(Engine& engine, std::unique_ptr<Parts> parts)
    : engine_(engine), parts_(std::move(parts)) {}

Server::~Server() {
  // Long enough for interrupted calls to send their status.
  static constexpr std::chrono::milliseconds kGrace(200);
  parts_->acceptor->Stop();
  engine_.Close();
  // gRPC cannot cancel a write that a stalled client does not take.
  const std::jthread severer([this](const std::stop_token& stop) {
    if (SleepUnlessStopped(2 * kGrace, stop)) parts_->acceptor->SeverAll();
  });
  parts_->grpc->Shutdown(std::chrono::system_clock::now() + kGrace);
}

}  // namespace gpumemd::server
