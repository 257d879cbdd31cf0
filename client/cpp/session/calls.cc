#include "client/cpp/session/calls.h"

#include "client/cpp/objects/requests.h"
#include "client/cpp/session/connection.h"
#include "client/cpp/session/transport.h"
#include "common/base/metadata.h"

namespace gpumemd::internal {
namespace {

// A call's sequence number, if it has one. The call counts as given up once this is gone.
class AwaitedCall {
 public:
  explicit AwaitedCall(core::Session& session) : session_(session) {}
  AwaitedCall(const AwaitedCall&) = delete;
  AwaitedCall& operator=(const AwaitedCall&) = delete;
  ~AwaitedCall() { End(); }

  // Waits, up to the client's timeout, while too many calls are in flight.
  absl::Status Begin(const std::stop_token& stop) {
    const auto deadline = std::chrono::steady_clock::now() + session_.timeout();
    while (!(call_ = session_.sequence().Begin(kMonitorInterval))) {
      if (stop.stop_requested()) return Error(Reason::kCancelled, "the call was stopped");
      if (std::chrono::steady_clock::now() >= deadline) {
        return Error(Reason::kTimeout, "the client had {} calls in flight for all of its timeout",
                     core::SequenceNumbers::kMaxInFlight);
      }
    }
    return absl::OkStatus();
  }
  void BeginAtOnce() {
    End();
    call_ = session_.sequence().Begin({}, /*urgent=*/true);
  }
  void End() {
    if (call_) session_.sequence().End(std::exchange(call_, std::nullopt)->number);
  }

  std::uint64_t number() const { return call_ ? call_->number : 0; }
  void Identify(Attempt& attempt) const {
    if (call_) attempt.context.AddMetadata(kSequenceKey, call_->metadata);
  }

 private:
  core::Session& session_;
  std::optional<core::SequenceNumbers::Call> call_;
};

void Identify(Attempt& attempt, const Lease& lease, const AwaitedCall* call) {
  attempt.context.AddMetadata(kLeaseKey, lease.token());
  if (call != nullptr) call->Identify(attempt);
}

// Every request is named for its method.
std::string PathFor(const google::protobuf::Message& request) {
  std::string_view method = request.GetDescriptor()->name();
  method.remove_suffix(std::string_view("Request").size());
  return fmt::format("/gpumemd.v1.DaemonService/{}", method);
}

}  // namespace

absl::Status Calls::Unary(const google::protobuf::Message& request,
                          google::protobuf::Message& response, const CallOptions& options) {
  return Streaming(
      request, [&](Attempt& attempt) { return attempt.Unary(PathFor(request), request, response); },
      options);
}

absl::Status Calls::Streaming(const google::protobuf::Message& request,
                              absl::FunctionRef<grpc::Status(Attempt&)> body,
                              const CallOptions& options) {
  RETURN_IF_ERROR(connection_.CheckUsable());
  AwaitedCall call(connection_.session());
  RETURN_IF_ERROR(call.Begin(options.stop));
  const Lease& first = connection_.lease();  // Another would not know that a try was a repeat.
  Transport::Route route{.retry = true, .stop = options.stop};
  if (options.extra) route.timeout = connection_.session().timeout() + *options.extra;
  bool reply_lost = false;
  absl::Status status = connection_.transport().Run(route, [&](Attempt& attempt) {
    // The call may need what they free, and the daemon may have come back only for this attempt.
    if (connection_.releases().overdue()) connection_.releases().Flush(options.stop);
    Identify(attempt, first, &call);
    grpc::Status outcome = body(attempt);
    if (!outcome.ok() && !attempt.refused()) reply_lost = true;
    return outcome;
  });
  if (status.ok()) {
    if (connection_.releases().overdue()) connection_.releases().Flush(options.stop);
    return status;
  }
  if ((reply_lost || ReasonOf(status) == Reason::kCancelled) && CreatesObjects(request)) {
    v1::Operation abandon;
    abandon.mutable_abandon()->set_call(call.number());
    call.End();  // Or the Abandon's own sequence would list the call as awaited.
    connection_.releases().Defer(std::move(abandon), first);
  }
  return Explain(status, options.stop);
}

absl::Status Calls::Explain(absl::Status status, const std::stop_token& stop) {
  const auto unasked = [&stop](const absl::Status& outcome) {
    return ReasonOf(outcome) == Reason::kCancelled && !stop.stop_requested();
  };
  if (!unasked(status)) return status;
  const v1::BatchRequest request;
  v1::BatchResponse response;
  absl::Status next = connection_.transport().Run(
      {.timeout = connection_.session().timeout(), .retry = true, .stop = stop},
      [&](Attempt& attempt) {
        Identify(attempt, connection_.lease(), nullptr);
        return attempt.Unary(PathFor(request), request, response);
      });
  if (unasked(next)) {
    // gRPC cancels the calls that arrive while its server shuts down.
    return Error(Reason::kShuttingDown, "gpumemd at {} is shutting down",
                 connection_.address().ToString());
  }
  return next.ok() ? status : next;
}

absl::Status Calls::Transfer(int connection, absl::FunctionRef<grpc::Status(Attempt&)> body) {
  RETURN_IF_ERROR(connection_.CheckUsable());
  AwaitedCall call(connection_.session());
  RETURN_IF_ERROR(call.Begin({}));
  bool repeated = false;
  return connection_.transport().Run({.channel = 1 + connection, .retry = true},
                                     [&](Attempt& attempt) {
                                       // A new number makes the daemon stop the previous attempt,
                                       // which may hang on a dead connection.
                                       if (std::exchange(repeated, true)) call.BeginAtOnce();
                                       Identify(attempt, connection_.lease(), &call);
                                       return body(attempt);
                                     });
}

absl::Status Calls::Brief(const google::protobuf::Message& request,
                          google::protobuf::Message& response) {
  return connection_.transport().Run({.timeout = connection_.brief_timeout()},
                                     [&](Attempt& attempt) {
                                       Identify(attempt, connection_.lease(), nullptr);
                                       return attempt.Unary(PathFor(request), request, response);
                                     });
}

absl::Status Calls::CleanUp(const v1::BatchRequest& request, v1::BatchResponse& response,
                            std::optional<std::chrono::milliseconds> timeout,
                            const std::stop_token& stop) {
  // A mere renewal has no reason to stop anything.
  AwaitedCall call(connection_.session());
  if (request.operations_size() > 0) call.BeginAtOnce();
  return connection_.transport().Run({.timeout = timeout, .stop = stop}, [&](Attempt& attempt) {
    Identify(attempt, connection_.lease(), &call);
    return attempt.Unary(PathFor(request), request, response);
  });
}

}  // namespace gpumemd::internal
