// There is one gRPC server, and all its methods are synchronous. gRPC lets one thread at a time
// poll for the whole process; a second server or a callback method brings threads that take turns
// at it, and each request that they read must wake another thread, which costs more than the call.
// More idle pollers than gRPC's default have the same effect.

#include "server/transport/server.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/base/sleep.h"
#include "common/status.h"
#include "common/wire/transport.h"
#include "server/dispatch/dispatcher.h"
#include "server/metrics/metrics.h"
#include "server/net/acceptor.h"
#include "server/transport/grpc/anonymous_calls.h"
#include "server/transport/grpc/credentials.h"
#include "server/transport/grpc/grpc_log.h"
#include "server/transport/grpc/health.h"
#include "server/transport/grpc/peer_service.h"
#include "server/transport/grpc/service.h"
#include "server/transport/handlers/encoded_methods.h"
#include "server/transport/socket/descriptor_service.h"

namespace gpumemd::server {
namespace {

// Where the server takes over accepted sockets, which it treats with one kind of credentials.
using ExternalAcceptor = grpc::experimental::ExternalConnectionAcceptor;

constexpr int kHandshakeMilliseconds = 20'000;
constexpr std::size_t kAnonymousCalls = 128;

void Configure(grpc::ServerBuilder& builder) {
  for (const auto& [name, value] : wire::TransportArguments()) {
    builder.AddChannelArgument(name, value);
  }
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);  // TCP keepalive does it.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeMilliseconds);
  builder.SetMaxReceiveMessageSize(kLimits.message_bytes);
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>> interceptors;
  interceptors.push_back(LimitAnonymousCalls(kAnonymousCalls));
  builder.experimental().SetInterceptorCreators(std::move(interceptors));
}

std::shared_ptr<ExternalAcceptor> AddExternalAcceptor(
    grpc::ServerBuilder& builder, std::shared_ptr<grpc::ServerCredentials> credentials) {
  return builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      std::move(credentials));
}

void AddSources(const Listener& listener, const std::shared_ptr<ExternalAcceptor>& external,
                TcpConnections& connections, UnauthenticatedConnections& unauthenticated,
                std::vector<Acceptor::Source>& sources) {
  const bool is_tcp = !listener.address().is_unix();
  for (const UniqueFd& socket : listener.sockets()) {
    const auto serve = [external, &connections, &unauthenticated, is_tcp,
                        listening = socket.get()](int accepted) {
      if (const auto peer = is_tcp ? TcpPeer::OfSocket(accepted) : std::nullopt) {
        connections.Add(*peer, accepted);
        unauthenticated.Add(*peer, accepted);
      }
      ExternalAcceptor::NewConnectionParameters connection{.listener_fd = listening,
                                                           .fd = accepted};
      external->HandleNewConnection(&connection);
    };
    sources.push_back({socket.get(), !is_tcp, serve});
  }
}

}  // namespace

struct Server::Parts {
  Parts(Engine& engine, Authenticator& authenticator, Metrics* metrics)
      : dispatcher(engine, std::bind_front(&Authenticator::Identify, &authenticator),
                   metrics != nullptr ? std::bind_front(&Metrics::Observe, metrics)
                                      : Dispatcher::Observer()),
        service(MakeService(dispatcher, connections)),
        peer_service(MakePeerService(dispatcher)),
        health(MakeHealthService(engine)) {}

  TcpConnections connections;
  Dispatcher dispatcher;
  DescriptorService descriptors{dispatcher, FindEncodedMethod};
  std::shared_ptr<grpc::Service> service;
  std::shared_ptr<grpc::Service> peer_service;
  std::shared_ptr<grpc::Service> health;
  std::unique_ptr<grpc::Server> grpc;
  std::unique_ptr<Acceptor> acceptor;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Engine& engine, const Listeners& listeners,
                                                      Authenticator& authenticator,
                                                      Metrics* metrics) {
  wire::PrepareProcess();
  CaptureGrpcLog();
  // Never undone: after large writes gRPC's own end can wait 10 s for an idle poller, and the
  // devices would not be released before the deadline for shutdown.
  grpc_init();
  auto parts = std::make_unique<Parts>(engine, authenticator, metrics);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Configure(builder);
  for (const auto& service : {parts->service, parts->peer_service, parts->health}) {
    builder.RegisterService(service.get());
  }

  const TlsOptions& tls = authenticator.options().tls;
  const auto plain = AddExternalAcceptor(builder, grpc::InsecureServerCredentials());
  const auto tcp =
      tls.enabled()
          ? AddExternalAcceptor(builder, MakeTlsCredentials(tls, authenticator.certificates()))
          : plain;
  std::vector<Acceptor::Source> sources;
  for (const auto& listener : listeners.service) {
    AddSources(*listener, listener->address().is_unix() ? plain : tcp, parts->connections,
               authenticator.unauthenticated(), sources);
    if (const UniqueFd& socket = listener->descriptor_socket()) {
      const auto serve = [&service = parts->descriptors](int accepted) {
        service.Serve(UniqueFd(accepted));
      };
      sources.push_back({socket.get(), /*is_unix=*/true, serve});
    }
  }
  if (listeners.health) {
    AddSources(*listeners.health, AddExternalAcceptor(builder, MakeHealthOnlyCredentials()),
               parts->connections, authenticator.unauthenticated(), sources);
  }

  parts->grpc = builder.BuildAndStart();
  if (!parts->grpc) return Error(Reason::kSystemError, "gRPC failed to start");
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
