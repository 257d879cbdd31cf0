#include "client/cpp/session/calls.h"

#include "absl/container/fixed_array.h"
#include "client/core/local_call.h"
#include "client/cpp/objects/requests.h"
#include "client/cpp/session/connection.h"
#include "client/cpp/session/transport.h"
#include "common/base/metadata.h"

namespace gpumemd::internal {
namespace {

core::StopCheck StopCheckFor(const std::stop_token& stop) {
  return [&stop] {
    return stop.stop_requested() ? Error(Reason::kCancelled, "the call was stopped") : OkStatus();
  };
}

// Adds the lease and, unless it is empty, the call's `gpumemd-sequence` to the metadata.
void Identify(Attempt& attempt, const Lease& lease, std::string_view sequence = {}) {
  attempt.context.AddMetadata(kLeaseKey, lease.token());
  if (!sequence.empty()) attempt.context.AddMetadata(kSequenceKey, std::string(sequence));
}

// Every request is named for its method.
std::string_view MethodOf(const google::protobuf::Message& request) {
  std::string_view method = request.GetDescriptor()->name();
  method.remove_suffix(std::string_view("Request").size());
  return method;
}

std::string PathFor(const google::protobuf::Message& request) {
  return fmt::format("/gpumemd.v1.DaemonService/{}", MethodOf(request));
}

// False if the call should go over gRPC.
absl::StatusOr<bool> CallThroughRing(core::Session& session, core::LocalCall call,
                                     const google::protobuf::Message& request,
                                     google::protobuf::Message& response,
                                     const core::WaitLimits& limits) {
  const std::size_t size = request.ByteSizeLong();
  if (size > ring::kMaxBodyBytes) return false;
  absl::FixedArray<char, 512> encoded(size);
  request.SerializeWithCachedSizesToArray(reinterpret_cast<std::uint8_t*>(encoded.data()));
  call.request = {encoded.data(), size};
  std::string reply;
  ASSIGN_OR_RETURN(const bool done, core::CallLocally(session, call, limits, reply));
  if (!done || reply.empty() || response.ParseFromString(reply)) return done;
  return Error(Reason::kUnknown, "the daemon's reply to {} is malformed", call.method);
}

// Gives back what a call may have made, whose reply is lost.
void Abandon(Connection& connection, const Lease& lease, core::AwaitedCall& call,
             const google::protobuf::Message& request) {
  if (!CreatesObjects(request)) return;
  v1::Operation abandon;
  abandon.mutable_abandon()->set_call(call.number());
  call.End();  // Or the Abandon's own sequence would list the call as awaited.
  connection.releases().Defer(std::move(abandon), lease);
}

}  // namespace

absl::Status Calls::Unary(const google::protobuf::Message& request,
                          google::protobuf::Message& response, const CallOptions& options) {
  core::Session& session = connection_.session();
  const std::string_view method = MethodOf(request);
  // Overdue releases are rare and must be sent first, which only Streaming does.
  if (core::MayCallLocally(session, method) && !connection_.releases().overdue()) {
    RETURN_IF_ERROR(connection_.CheckUsable());
    core::AwaitedCall call(session.sequence());
    RETURN_IF_ERROR(call.Begin({session.timeout(), StopCheckFor(options.stop)}));
    const Lease& lease = connection_.lease();
    const auto timeout =
        options.extra_timeout ? session.timeout() + *options.extra_timeout : core::kForever;
    const absl::StatusOr<bool> done =
        CallThroughRing(session, {.method = method, .sequence = call.metadata()}, request, response,
                        {timeout, StopCheckFor(options.stop)});
    if (core::IsTimeoutOrCancelled(FromAbseil(done.status()))) {
      Abandon(connection_, lease, call, request);
    }
    if (done.value_or(true)) return done.status();
  }
  return Streaming(
      request, [&](Attempt& attempt) { return attempt.Unary(PathFor(request), request, response); },
      options);
}

absl::Status Calls::Streaming(const google::protobuf::Message& request,
                              absl::FunctionRef<grpc::Status(Attempt&)> body,
                              const CallOptions& options) {
  RETURN_IF_ERROR(connection_.CheckUsable());
  core::AwaitedCall call(connection_.session().sequence());
  RETURN_IF_ERROR(call.Begin({connection_.session().timeout(), StopCheckFor(options.stop)}));
  // Every attempt uses this lease, as a new one would not know that an attempt is a repeat.
  const Lease& lease = connection_.lease();
  Transport::Route route{.retry = true, .stop = options.stop};
  if (options.extra_timeout) {
    route.timeout = connection_.session().timeout() + *options.extra_timeout;
  }
  bool reply_lost = false;
  absl::Status status = connection_.transport().Run(route, [&](Attempt& attempt) {
    // The call may need the memory that overdue releases free. They are flushed before each
    // attempt, as the daemon may only just have come back.
    if (connection_.releases().overdue()) connection_.releases().Flush(options.stop);
    Identify(attempt, lease, call.metadata());
    grpc::Status outcome = body(attempt);
    if (!outcome.ok() && !attempt.refused()) reply_lost = true;
    return outcome;
  });
  if (status.ok()) {
    if (connection_.releases().overdue()) connection_.releases().Flush(options.stop);
    return status;
  }
  if (reply_lost || ReasonOf(status) == Reason::kCancelled) {
    Abandon(connection_, lease, call, request);
  }
  return ExplainCancellation(status, options.stop);
}

absl::Status Calls::ExplainCancellation(absl::Status status, const std::stop_token& stop) {
  const auto unasked = [&stop](const absl::Status& outcome) {
    return ReasonOf(outcome) == Reason::kCancelled && !stop.stop_requested();
  };
  if (!unasked(status)) return status;
  const v1::BatchRequest request;
  v1::BatchResponse response;
  absl::Status next = connection_.transport().Run(
      {.timeout = connection_.session().timeout(), .retry = true, .stop = stop},
      [&](Attempt& attempt) {
        Identify(attempt, connection_.lease());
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
  core::AwaitedCall call(connection_.session().sequence());
  RETURN_IF_ERROR(call.Begin({connection_.session().timeout()}));
  bool repeated = false;
  const auto attempt_transfer = [&](Attempt& attempt) {
    // A new number makes the daemon stop the previous attempt, which may hang on a dead connection.
    if (std::exchange(repeated, true)) call.BeginUrgent();
    Identify(attempt, connection_.lease(), call.metadata());
    return body(attempt);
  };
  return connection_.transport().Run({.channel = 1 + connection, .retry = true}, attempt_transfer);
}

absl::Status Calls::TryOnce(const google::protobuf::Message& request,
                            google::protobuf::Message& response) {
  return connection_.transport().Run({.timeout = connection_.brief_timeout()},
                                     [&](Attempt& attempt) {
                                       Identify(attempt, connection_.lease());
                                       return attempt.Unary(PathFor(request), request, response);
                                     });
}

absl::Status Calls::TryReleases(const v1::BatchRequest& request, v1::BatchResponse& response) {
  if (const std::string_view method = MethodOf(request);
      core::MayCallLocally(connection_.session(), method)) {
    ASSIGN_OR_RETURN(const bool done, CallThroughRing(connection_.session(), {method}, request,
                                                      response, {connection_.brief_timeout()}));
    if (done) return absl::OkStatus();
  }
  return TryOnce(request, response);
}

absl::Status Calls::TryCleanup(const v1::BatchRequest& request, v1::BatchResponse& response,
                               std::optional<std::chrono::milliseconds> timeout,
                               const std::stop_token& stop) {
  // A sequence number stops the calls that were given up. An empty batch only renews the lease, and
  // needs none.
  core::AwaitedCall call(connection_.session().sequence());
  if (request.operations_size() > 0) call.BeginUrgent();
  return connection_.transport().Run({.timeout = timeout, .stop = stop}, [&](Attempt& attempt) {
    Identify(attempt, connection_.lease(), call.metadata());
    return attempt.Unary(PathFor(request), request, response);
  });
}

}  // namespace gpumemd::internal
