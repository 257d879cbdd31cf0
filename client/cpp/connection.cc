#include "client/cpp/connection.h"

#include <unistd.h>

#include <algorithm>

#include "client/cpp/requests.h"
#include "client/cpp/transport.h"
#include "common/sleep.h"
#include "common/wire/transport.h"

namespace gpumemd::internal {
namespace {

constexpr std::chrono::milliseconds kReconnectStep(100);

bool MeansAway(Reason reason) {
  return reason == Reason::kUnreachable || reason == Reason::kTimeout ||
         reason == Reason::kShuttingDown || reason == Reason::kCancelled ||
         reason == Reason::kDeviceLost;
}

void Identify(Attempt& attempt, const Lease& lease, const SequenceNumbers::Ticket* ticket) {
  attempt.context.AddMetadata(wire::kLeaseKey, lease.token());
  if (ticket != nullptr) attempt.context.AddMetadata(wire::kSequenceKey, ticket->text());
}

// Every request is named for its method.
std::string PathFor(const google::protobuf::Message& request) {
  std::string_view method = request.GetDescriptor()->name();
  method.remove_suffix(std::string_view("Request").size());
  return fmt::format("/gpumemd.v1.DaemonService/{}", method);
}

}  // namespace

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

Connection::~Connection() { Close().IgnoreError(); }

const Address& Connection::address() const { return transport_->address(); }

absl::Status Connection::OpenLease() {
  ASSIGN_OR_RETURN(std::unique_ptr<Lease> lease, Lease::Open(*transport_, options_));
  if (!leases_.empty()) leases_.back()->Detach();
  const std::chrono::milliseconds interval = lease->ttl() / 4;
  drops_.Clear();
  lease_ = leases_.emplace_back(std::move(lease)).get();
  if (address().is_unix()) return absl::OkStatus();

  // Over TCP, calls prove life better than an open stream does: a vanished client's lease then ends
  // within its TTL, not a ping timeout later.
  ASSIGN_OR_RETURN(renewer_, StartThread([this, interval](const std::stop_token& stop) {
                     RenewUntil(stop, interval);
                   }));
  return absl::OkStatus();
}

absl::Status Connection::ReplaceEndedLease(std::chrono::milliseconds timeout,
                                           const std::stop_token& stop) {
  const auto give_up = std::chrono::steady_clock::now() + std::clamp(timeout, {}, kForever);
  // The first try may only find that the old connection has broken.
  for (int tries = 1;; ++tries) {
    RETURN_IF_ERROR(CheckUsable());
    absl::Status status = TryToReplaceEndedLease();
    const bool late = tries > 1 && std::chrono::steady_clock::now() >= give_up;
    if (!MeansAway(ReasonOf(status)) || late || !SleepUnlessStopped(kReconnectStep / 10, stop)) {
      return status;
    }
    AwaitChannel();
  }
}

absl::Status Connection::TryToReplaceEndedLease() {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckUsable());
  v1::BatchResponse response;
  const absl::Status status = CallBriefly(v1::BatchRequest(), response);
  return MeansLeaseGone(ReasonOf(status)) ? OpenLease() : status;
}

void Connection::AwaitChannel() {
  if (address().is_unix()) return;
  // An idle channel makes no progress on connecting unless somebody waits for it.
  if (const auto channel = transport_->Channel(0); channel.ok()) {
    (*channel)->WaitForConnected(Transport::Clock::now() + kReconnectStep);
  }
}

void Connection::RenewUntil(const std::stop_token& stop, std::chrono::milliseconds interval) {
  while (SleepUnlessStopped(drops_.unanswered() ? kReconnectStep : interval, stop)) {
    AwaitChannel();
    drops_.Flush(stop);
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

absl::Status Connection::Call(const google::protobuf::Message& request,
                              google::protobuf::Message& response, const CallOptions& options) {
  return CallStreaming(
      request, [&](Attempt& attempt) { return attempt.Unary(PathFor(request), request, response); },
      options);
}

absl::Status Connection::CallStreaming(const google::protobuf::Message& request,
                                       absl::FunctionRef<grpc::Status(Attempt&)> body,
                                       const CallOptions& options) {
  RETURN_IF_ERROR(CheckUsable());
  std::optional<SequenceNumbers::Ticket> ticket(std::in_place, sequence_);
  const Lease& first = lease();  // Another would not know that a try was a repeat.
  Transport::Route route{.retry = true, .stop = options.stop};
  if (options.extra) route.timeout = std::min(options_.timeout, kForever) + *options.extra;
  bool reply_lost = false;
  absl::Status status = transport_->Run(route, [&](Attempt& attempt) {
    // The call may need what they free, and the daemon may have come back only for this attempt.
    if (drops_.overdue()) drops_.Flush(options.stop);
    Identify(attempt, first, &*ticket);
    grpc::Status outcome = body(attempt);
    if (!outcome.ok() && !attempt.refused()) reply_lost = true;
    return outcome;
  });
  if (status.ok()) {
    if (drops_.overdue()) drops_.Flush(options.stop);
    return status;
  }
  if ((reply_lost || ReasonOf(status) == Reason::kCancelled) && CreatesObjects(request)) {
    v1::Operation abandon;
    abandon.mutable_abandon()->set_call(ticket->number());
    ticket.reset();  // Or the Abandon's own sequence would list the call as awaited.
    drops_.Defer(std::move(abandon), first);
  }
  return Explain(status, options.stop);
}

absl::Status Connection::Explain(absl::Status status, const std::stop_token& stop) {
  const auto unasked = [&stop](const absl::Status& outcome) {
    return ReasonOf(outcome) == Reason::kCancelled && !stop.stop_requested();
  };
  if (!unasked(status)) return status;
  const v1::BatchRequest request;
  v1::BatchResponse response;
  absl::Status next = transport_->Run({.timeout = options_.timeout, .retry = true, .stop = stop},
                                      [&](Attempt& attempt) {
                                        Identify(attempt, lease(), nullptr);
                                        return attempt.Unary(PathFor(request), request, response);
                                      });
  if (unasked(next)) {
    // gRPC cancels the calls that arrive while its server shuts down.
    return Error(Reason::kShuttingDown, "gpumemd at {} is shutting down", address().ToString());
  }
  return next.ok() ? status : next;
}

absl::Status Connection::Transfer(int connection, absl::FunctionRef<grpc::Status(Attempt&)> body) {
  RETURN_IF_ERROR(CheckUsable());
  return transport_->Run({.channel = 1 + connection, .retry = true}, [&](Attempt& attempt) {
    // A new number makes the daemon stop the previous attempt, which may hang on a dead connection.
    const SequenceNumbers::Ticket ticket(sequence_);
    Identify(attempt, lease(), &ticket);
    return body(attempt);
  });
}

void Connection::SeverTransfers() { transport_->SeverBulkChannels(); }

absl::Status Connection::CallBriefly(const google::protobuf::Message& request,
                                     google::protobuf::Message& response) {
  return transport_->Run({.timeout = brief_timeout()}, [&](Attempt& attempt) {
    Identify(attempt, lease(), nullptr);
    return attempt.Unary(PathFor(request), request, response);
  });
}

absl::Status Connection::CleanUp(const v1::BatchRequest& request, v1::BatchResponse& response,
                                 std::optional<std::chrono::milliseconds> timeout,
                                 const std::stop_token& stop) {
  // A mere renewal has no reason to stop anything.
  std::optional<SequenceNumbers::Ticket> ticket;
  if (request.operations_size() > 0) ticket.emplace(sequence_, /*urgent=*/true);
  return transport_->Run({.timeout = timeout, .stop = stop}, [&](Attempt& attempt) {
    Identify(attempt, lease(), ticket ? &*ticket : nullptr);
    return attempt.Unary(PathFor(request), request, response);
  });
}

absl::Status Connection::Close() {
  if (process_ != ::getpid() || closed_.exchange(true) || lease_ == nullptr) {
    return absl::OkStatus();
  }
  const std::lock_guard lock(mutex_);
  renewer_ = {};
  drops_.Close();
  staging_.Close();
  v1::CloseLeaseResponse response;
  return CallBriefly(v1::CloseLeaseRequest(), response);
}

}  // namespace gpumemd::internal
