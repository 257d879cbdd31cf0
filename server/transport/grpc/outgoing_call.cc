#include "server/transport/grpc/outgoing_call.h"

#include "common/base/metadata.h"
#include "common/status.h"

namespace gpumemd::server {

OutgoingCall::OutgoingCall(const Route& route, const std::string& method,
                           const std::string& request)
    : peer_("gpumemd at " + route.peer), timeout_(route.timeout), request_(request) {
  if (!route.token.empty()) context_.AddMetadata(kAuthorizationKey, "Bearer " + route.token);
  stream_ = grpc::GenericStub(route.channel)
                .PrepareCall(&context_, "/gpumemd.v1.PeerService/" + method, &queue_);
}

OutgoingCall::~OutgoingCall() {
  void* tag = nullptr;
  bool ok = false;
  grpc::Status status;
  if (started_ && !finished_) {
    context_.TryCancel();
    stream_->Finish(&status, this);
    queue_.Next(&tag, &ok);
  }
  queue_.Shutdown();
  while (queue_.Next(&tag, &ok)) {
  }
}

absl::StatusOr<bool> OutgoingCall::Read(grpc::ByteBuffer& response, Interrupt interrupt) {
  RETURN_IF_ERROR(interrupt());
  bool open = true;
  if (!std::exchange(started_, true)) {
    stream_->StartCall(this);
    ASSIGN_OR_RETURN(open, Await(interrupt));
    if (open) {
      stream_->WriteLast(grpc::ByteBuffer(&request_, 1), {}, this);
      RETURN_IF_ERROR(Await(interrupt));
    }
  }
  if (open) {
    stream_->Read(&response, this);
    ASSIGN_OR_RETURN(open, Await(interrupt));
  }
  if (open) return true;
  grpc::Status status;
  finished_ = true;
  stream_->Finish(&status, this);
  RETURN_IF_ERROR(Await(interrupt));
  RETURN_IF_ERROR(Outcome(status));
  return false;
}

absl::StatusOr<bool> OutgoingCall::Await(Interrupt interrupt) {
  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  void* tag = nullptr;
  bool ok = false;
  while (queue_.AsyncNext(&tag, &ok,
                          std::chrono::system_clock::now() + std::chrono::milliseconds(20)) ==
         grpc::CompletionQueue::TIMEOUT) {
    absl::Status status = interrupt();
    if (std::chrono::steady_clock::now() > deadline) {
      status.Update(
          Error(Reason::kUnreachable, "{} was silent for {} ms", peer_, timeout_.count()));
    }
    if (status.ok()) continue;
    context_.TryCancel();
    queue_.Next(&tag, &ok);
    return status;
  }
  return ok;
}

absl::Status OutgoingCall::Outcome(const grpc::Status& status) const {
  if (status.ok()) return absl::OkStatus();
  const auto& trailers = context_.GetServerTrailingMetadata();
  const auto found = trailers.find(kReasonKey);
  if (status.error_code() == grpc::StatusCode::UNIMPLEMENTED && found == trailers.end()) {
    return Error(Reason::kUnsupported, "{} is of an older release, or is no gpumemd", peer_);
  }
  if (found == trailers.end()) {
    return Error(Reason::kUnreachable, "cannot reach {}: {}", peer_, status.error_message());
  }
  // Most reasons describe the other daemon's state, and would mislead this daemon's client.
  const auto as = [&](Reason reason, std::string_view advice = {}) {
    return Error(reason, "{}: {}{}", peer_, status.error_message(), advice);
  };
  switch (const Reason reason = ParseReason({found->second.data(), found->second.size()})) {
    case Reason::kUnauthenticated:
      return as(Reason::kPermissionDenied, "; see --peer-token-file");
    case Reason::kLimitExceeded:
      return as(Reason::kBusy);
    case Reason::kPermissionDenied:
    case Reason::kUnknownBundle:
    case Reason::kBadFile:
    case Reason::kAbandoned:
      return as(reason);
    default:
      return as(Reason::kUnreachable);
  }
}

}  // namespace gpumemd::server
