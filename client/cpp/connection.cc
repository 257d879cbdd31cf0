#include "client/cpp/connection.h"

#include <google/protobuf/empty.pb.h>
#include <google/protobuf/wrappers.pb.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "client/cpp/transport.h"
#include "common/sleep.h"
#include "common/wire/messages.h"
#include "common/wire/transport.h"

namespace gpumemd::internal {
namespace {

// The drops that this thread is collecting, if any.
struct DropGroup {
  const Connection* connection;
  std::vector<v1::Operation> drops;
};
thread_local DropGroup* drop_group = nullptr;

// Every request is named for its method.
std::string PathFor(const google::protobuf::Message& request) {
  std::string_view method = request.GetDescriptor()->name();
  method.remove_suffix(std::string_view("Request").size());
  return fmt::format("/gpumemd.v1.DaemonService/{}", method);
}

}  // namespace

absl::StatusOr<bool> CheckHealth(std::string_view address, const ClientOptions& options) {
  ASSIGN_OR_RETURN(const auto transport, Transport::Create(address, options, /*with_token=*/false));
  // On the wire these two equal grpc.health.v1's messages, which gRPC for C++ does not ship.
  const google::protobuf::Empty whole_server;
  google::protobuf::Int32Value status;
  RETURN_IF_ERROR(
      transport->Run({.timeout = options.timeout, .first = true}, [&](Attempt& attempt) {
        return attempt.Unary("/grpc.health.v1.Health/Check", whole_server, status);
      }));
  constexpr int kServing = 1;
  return status.value() == kServing;
}

// An open KeepLease call. Nobody reads from it: the daemon only needs to see it end.
struct Connection::Attachment {
  Attempt attempt;
  std::unique_ptr<grpc::ClientReader<v1::KeepLeaseResponse>> reader;
};

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(std::string_view address,
                                                             const ClientOptions& options) {
  ASSIGN_OR_RETURN(auto transport, Transport::Create(address, options, /*with_token=*/true));
  const auto destroy = [](Connection* connection) {
    // A forked child has none of the threads, and shares the parent's sockets.
    if (connection->process_ == ::getpid()) delete connection;
  };
  std::shared_ptr<Connection> connection(new Connection(std::move(transport), options), destroy);
  RETURN_IF_ERROR(connection->OpenLease());
  return connection;
}

Connection::Connection(std::unique_ptr<Transport> transport, ClientOptions options)
    : process_(::getpid()), options_(std::move(options)), transport_(std::move(transport)) {}

Connection::~Connection() {
  Close().IgnoreError();
  if (attachment_) {
    attachment_->attempt.context.TryCancel();
    std::ignore = attachment_->reader->Finish();
  }
}

const Address& Connection::address() const { return transport_->address(); }

absl::Status Connection::OpenLease() {
  const auto call = [this](const google::protobuf::Message& request, auto& response) {
    return transport_->Run({.timeout = options_.timeout, .first = true}, [&](Attempt& attempt) {
      return attempt.Unary(PathFor(request), request, response);
    });
  };
  v1::GetInfoResponse info;
  RETURN_IF_ERROR(call(v1::GetInfoRequest(), info));
  info_ = wire::FromProto(info);

  RETURN_IF_ERROR(ExpectUtf8("the label", options_.label));
  v1::OpenLeaseRequest request;
  request.set_ttl_ms(options_.ttl.count());
  request.set_end_on_disconnect(address().is_unix());
  request.set_label(options_.label.empty()
                        ? fmt::format("{:.200}[{}]", program_invocation_short_name, process_)
                        : options_.label);
  v1::OpenLeaseResponse lease;
  RETURN_IF_ERROR(call(request, lease));
  token_ = lease.token();
  if (address().is_unix()) return Attach();

  // Over TCP, calls prove life better than an open stream does: a vanished client's lease then ends
  // within its TTL, not a ping timeout later.
  const std::chrono::milliseconds interval(lease.ttl_ms() / 4);
  renewer_ =
      std::jthread([this, interval](const std::stop_token& stop) { RenewUntil(stop, interval); });
  return absl::OkStatus();
}

absl::Status Connection::Attach() {
  ASSIGN_OR_RETURN(const auto channel, transport_->Channel(0));
  std::unique_ptr<Attachment> attachment(new Attachment{{channel}});
  transport_->Authorize(attachment->attempt);
  Identify(attachment->attempt, nullptr);
  attachment->reader = attachment->attempt.Reader<v1::KeepLeaseResponse>(
      "/gpumemd.v1.DaemonService/KeepLease", v1::KeepLeaseRequest());
  if (v1::KeepLeaseResponse attached; !attachment->reader->Read(&attached)) {
    return transport_->Interpret(attachment->reader->Finish(), attachment->attempt.context);
  }
  attachment_ = std::move(attachment);
  return absl::OkStatus();
}

void Connection::RenewUntil(const std::stop_token& stop, std::chrono::milliseconds interval) {
  constexpr std::chrono::milliseconds kReconnectStep(100);
  while (SleepUnlessStopped(unanswered_ ? kReconnectStep : interval, stop)) {
    // An idle channel makes no progress on connecting unless somebody waits for it.
    if (const auto channel = transport_->Channel(0); channel.ok()) {
      (*channel)->WaitForConnected(Transport::Clock::now() + kReconnectStep);
    }
    SendDrops({});
  }
}

absl::Status Connection::CheckUsable() const {
  if (process_ != ::getpid()) {
    return Error(Reason::kForked,
                 "this client belongs to process {}, and gRPC does not survive a fork; start the "
                 "child with exec, connect there, and Retain the handles that it needs",
                 process_);
  }
  return closed_ ? Error(Reason::kLeaseEnded, "the client was closed") : absl::OkStatus();
}

void Connection::Identify(Attempt& attempt, const SequenceNumbers::Ticket* ticket) const {
  attempt.context.AddMetadata(wire::kLeaseKey, token_);
  if (ticket != nullptr) attempt.context.AddMetadata(wire::kSequenceKey, ticket->text());
}

absl::Status Connection::Call(const google::protobuf::Message& request,
                              google::protobuf::Message& response, const Patience& patience) {
  return CallStreaming(
      [&](Attempt& attempt) { return attempt.Unary(PathFor(request), request, response); },
      patience);
}

absl::Status Connection::CallStreaming(absl::FunctionRef<grpc::Status(Attempt&)> body,
                                       const Patience& patience) {
  RETURN_IF_ERROR(CheckUsable());
  const SequenceNumbers::Ticket ticket(sequence_);
  Transport::Route route{.retry = true, .stop = patience.stop};
  if (patience.extra) route.timeout = std::min(options_.timeout, kForever) + *patience.extra;
  RETURN_IF_ERROR(transport_->Run(route, [&](Attempt& attempt) {
    Identify(attempt, &ticket);
    return body(attempt);
  }));
  if (unanswered_ || HasUnsentDrops()) SendDrops({});
  return absl::OkStatus();
}

absl::Status Connection::Transfer(int connection, absl::FunctionRef<grpc::Status(Attempt&)> body) {
  RETURN_IF_ERROR(CheckUsable());
  return transport_->Run({.channel = 1 + connection, .retry = true}, [&](Attempt& attempt) {
    // A new number makes the daemon stop the previous attempt, which may hang on a dead connection.
    const SequenceNumbers::Ticket ticket(sequence_);
    Identify(attempt, &ticket);
    return body(attempt);
  });
}

void Connection::SeverTransfers() { transport_->SeverBulkChannels(); }

absl::Status Connection::CallBriefly(const google::protobuf::Message& request,
                                     google::protobuf::Message& response) {
  return transport_->Run({.timeout = std::min(options_.timeout, kBriefTimeout)},
                         [&](Attempt& attempt) {
                           Identify(attempt, nullptr);
                           return attempt.Unary(PathFor(request), request, response);
                         });
}

void Connection::Drop(v1::Operation release) {
  if (!CheckUsable().ok()) return;
  DropTogether([&] { drop_group->drops.push_back(std::move(release)); });
}

void Connection::DropTogether(absl::FunctionRef<void()> body) {
  if ((drop_group != nullptr && drop_group->connection == this) || !CheckUsable().ok()) {
    body();
    return;
  }
  DropGroup group{this};
  DropGroup* const outer = std::exchange(drop_group, &group);
  body();
  drop_group = outer;
  if (group.drops.empty()) return;
  // Destructors do not each wait for a daemon that has just failed to answer.
  unanswered_ ? KeepDrops(group.drops) : SendDrops(std::move(group.drops));
}

void Connection::SendDrops(std::vector<v1::Operation> drops) {
  {
    const std::lock_guard lock(mutex_);
    drops.insert(drops.end(), unsent_drops_.begin(), unsent_drops_.end());
    unsent_drops_.clear();
  }
  do {
    const std::size_t count = std::min<std::size_t>(drops.size(), info_.limits.batch_operations);
    const auto first = drops.end() - static_cast<std::ptrdiff_t>(count);
    v1::BatchRequest request;
    request.mutable_operations()->Add(first, drops.end());
    v1::BatchResponse response;
    const absl::Status status = CallBriefly(request, response);
    const Reason reason = ReasonOf(status);
    unanswered_ = reason == Reason::kUnreachable || reason == Reason::kTimeout;
    // Unless the lease has gone, whatever refused them may pass: a limit, or a stale token.
    if (!status.ok() && reason != Reason::kLeaseEnded && reason != Reason::kOtherDaemon) break;
    drops.erase(first, drops.end());
  } while (!drops.empty());
  KeepDrops(drops);
}

void Connection::KeepDrops(const std::vector<v1::Operation>& drops) {
  const std::lock_guard lock(mutex_);
  unsent_drops_.insert(unsent_drops_.end(), drops.begin(), drops.end());
}

bool Connection::HasUnsentDrops() {
  const std::lock_guard lock(mutex_);
  return !unsent_drops_.empty();
}

absl::Status Connection::Close() {
  if (process_ != ::getpid() || closed_.exchange(true) || token_.empty()) return absl::OkStatus();
  renewer_ = {};
  staging_.Close();
  v1::CloseLeaseResponse response;
  return CallBriefly(v1::CloseLeaseRequest(), response);
}

}  // namespace gpumemd::internal
