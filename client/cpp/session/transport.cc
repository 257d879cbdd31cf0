#include "client/cpp/session/transport.h"

#include <google/protobuf/message_lite.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/impl/client_unary_call.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/security/credentials.h>
#include <sys/socket.h>

#include <algorithm>
#include <thread>

#include "client/cpp/session/tls.h"
#include "common/status.h"
#include "common/wire/transport.h"

namespace gpumemd::internal {

grpc::Status Attempt::Unary(const std::string& path, const google::protobuf::MessageLite& request,
                            google::protobuf::MessageLite& response) {
  const grpc::internal::RpcMethod method(path.c_str(), grpc::internal::RpcMethod::NORMAL_RPC);
  return grpc::internal::BlockingUnaryCall(channel.get(), method, &context, request, &response);
}

bool Attempt::refused() const { return context.GetServerTrailingMetadata().contains(kReasonKey); }

absl::StatusOr<std::shared_ptr<core::Session>> OpenSession(std::string_view address,
                                                           const ClientOptions& options,
                                                           bool with_token) {
  constexpr int kMaxConnections = 64;
  if (options.connections < 1 || options.connections > kMaxConnections) {
    return Error(Reason::kInvalidArgument, "connections must be from 1 to {}, not {}",
                 kMaxConnections, options.connections);
  }
  if (options.timeout.count() <= 0 || options.ttl.count() < 0) {
    return Error(Reason::kInvalidArgument,
                 "the timeout must be positive, and the TTL not negative");
  }
  const auto if_set = [](const std::string& text) {
    return text.empty() ? std::nullopt : std::optional(text);
  };
  const core::CredentialOptions credentials{
      .token = with_token ? if_set(options.token) : "",
      .token_file = with_token ? if_set(options.token_file) : "",
      .tls = options.tls,
      .ca = if_set(options.ca),
      .cert = if_set(options.cert),
      .key = if_set(options.key),
      .server_name = if_set(options.server_name),
      .plaintext_token = options.plaintext_token};
  wire::PrepareProcess();
  return core::Session::Create(address, {credentials, options.timeout, options.shared_memory});
}

Transport::Transport(core::Session& session, const ClientOptions& options)
    : session_(session),
      reconnect_timeout_(options.reconnect_timeout),
      links_(1 + options.connections) {}

absl::StatusOr<std::shared_ptr<grpc::Channel>> Transport::Channel(int index) {
  const std::lock_guard lock(mutex_);
  Link& link = links_.at(index);
  if (link.channel) return link.channel;

  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : wire::TransportArguments()) arguments.SetInt(name, value);
  if (address_.is_unix()) {
    // No pings: the kernel reports a daemon's death, and dropping a paused one would end the lease.
    ASSIGN_OR_RETURN(UniqueFd socket, ConnectUnix(address_.path(), SOCK_STREAM));
    link.socket = std::make_unique<core::CloseOnForkFd>(std::move(socket));
    const int lent = link.socket->Lend();
    if (lent < 0) return SystemError("cannot connect to " + address_.path());
    return link.channel = grpc::CreateCustomInsecureChannelFromFd("localhost", lent, arguments);
  }
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // A connection for each channel.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);             // gRPC's own would buffer uploads.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  std::shared_ptr<grpc::ChannelCredentials> credentials = grpc::InsecureChannelCredentials();
  if (tls_) {
    ASSIGN_OR_RETURN(const TlsFiles files, ReadTlsFiles(*tls_));
    credentials = grpc::SslCredentials(
        {.pem_root_certs = files.ca, .pem_private_key = files.key, .pem_cert_chain = files.cert});
    if (tls_->server_name != address_.host()) arguments.SetSslTargetNameOverride(tls_->server_name);
  }
  return link.channel =
             grpc::CreateCustomChannel("dns:///" + address_.ToString(), credentials, arguments);
}

void Transport::Authorize(Attempt& attempt) {
  const std::string value = session_.Authorization();
  if (!value.empty()) attempt.context.AddMetadata(kAuthorizationKey, value);
}

void Transport::SeverBulkChannels() {
  const std::lock_guard lock(mutex_);
  for (Link& link : std::span(links_).subspan(1)) {
    if (!link.socket) continue;
    ::shutdown(link.socket->get(), SHUT_RDWR);
    link = {};
  }
}

void Transport::AwaitChannel() {
  if (address().is_unix()) return;
  // An idle channel makes no progress on connecting unless somebody waits for it.
  if (const auto channel = Channel(0); channel.ok()) {
    (*channel)->WaitForConnected(Clock::now() + kReconnectStep);
  }
}

void Transport::Forget(int index, const std::shared_ptr<grpc::Channel>& failed) {
  const std::lock_guard lock(mutex_);
  if (links_.at(index).channel == failed) links_.at(index) = {};
}

absl::Status Transport::Run(const Route& route, absl::FunctionRef<grpc::Status(Attempt&)> body) {
  const auto deadline =
      Clock::now() + std::min(route.timeout.value_or(core::kForever), core::kForever);
  for (int tries = 1;; ++tries) {
    ASSIGN_OR_RETURN(const auto channel, Channel(route.channel));
    Attempt attempt{channel};
    if (route.timeout) attempt.context.set_deadline(deadline);
    Authorize(attempt);
    const std::stop_callback cancel(route.stop, [&attempt] { attempt.context.TryCancel(); });
    absl::Status status = Interpret(body(attempt), attempt.context);
    if (status.ok() || ReasonOf(status) != Reason::kUnreachable) {
      broken_since_ = Clock::time_point();
      return status;
    }
    if (address_.is_unix()) {
      // The daemon has gone, and the lease with it. One more try tells what is there now.
      Forget(route.channel, channel);
      if (route.retry && tries == 1) continue;
      return status;
    }
    // The certificates may have been renewed since the channel read them.
    if (tls_) Forget(route.channel, channel);
    if (route.diagnose_tls || (tls_ && route.retry)) RETURN_IF_ERROR(DiagnoseTls(address_, tls_));
    Clock::time_point since;
    if (const auto now = Clock::now(); broken_since_.compare_exchange_strong(since, now)) {
      since = now;
    }
    const auto give_up = std::min(deadline, since + std::min(reconnect_timeout_, core::kForever));
    if (!route.retry || route.stop.stop_requested() || Clock::now() >= give_up) return status;
    AwaitReconnection(route, give_up);
  }
}

void Transport::AwaitReconnection(const Route& route, Clock::time_point give_up) {
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  while (!route.stop.stop_requested() && Clock::now() < give_up) {
    const auto channel = Channel(route.channel);
    if (!channel.ok() ||
        (*channel)->WaitForConnected(std::min(give_up, Clock::now() + kReconnectStep))) {
      return;
    }
  }
}

absl::Status Transport::Interpret(const grpc::Status& status,
                                  const grpc::ClientContext& context) const {
  if (status.ok()) return absl::OkStatus();
  const auto& trailers = context.GetServerTrailingMetadata();
  if (const auto found = trailers.find(kReasonKey); found != trailers.end()) {
    const Reason reason = ParseReason({found->second.data(), found->second.size()});
    if (reason != Reason::kUnknown) return MakeError(reason, status.error_message());
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }
  const std::string daemon = "gpumemd at " + address_.ToString();
  switch (status.error_code()) {
    case grpc::StatusCode::UNAVAILABLE:
      return Error(Reason::kUnreachable, "cannot reach {}: {}", daemon, status.error_message());
    case grpc::StatusCode::DEADLINE_EXCEEDED:
      return Error(Reason::kTimeout, "{} did not answer within the client's timeout", daemon);
    case grpc::StatusCode::CANCELLED:
      return Error(Reason::kCancelled, "the call to {} was cancelled", daemon);
    case grpc::StatusCode::UNAUTHENTICATED:
      return Error(Reason::kUnauthenticated, "{} refused the credentials", daemon);
    case grpc::StatusCode::RESOURCE_EXHAUSTED:
      return MakeError(Reason::kLimitExceeded, status.error_message());
    case grpc::StatusCode::UNIMPLEMENTED:
      return Error(Reason::kUnsupported,
                   "the server at {} does not know the call: it is an older "
                   "gpumemd, or none",
                   address_.ToString());
    default:
      return {static_cast<absl::StatusCode>(status.error_code()),
              fmt::format("the call to {} failed with gRPC status {}: {}", daemon,
                          static_cast<int>(status.error_code()), status.error_message())};
  }
}

}  // namespace gpumemd::internal
