#include "server/rpc/call.h"

#include "absl/strings/str_replace.h"
#include "common/sleep.h"
#include "common/wire/transport.h"

namespace gpumemd::server {
namespace {

std::optional<std::string_view> FindMetadata(const grpc::ServerContextBase& context,
                                             const char* key) {
  const auto& metadata = context.client_metadata();
  const auto found = metadata.find(key);
  if (found == metadata.end()) return std::nullopt;
  return std::string_view(found->second.data(), found->second.size());
}

absl::Status Cancelled() { return Error(Reason::kCancelled, "the client cancelled the call"); }

}  // namespace

grpc::Status Conclude(grpc::ServerContextBase& context, const absl::Status& status) {
  if (status.ok()) return grpc::Status::OK;
  context.AddTrailingMetadata(wire::kReasonKey, std::string(ReasonName(ReasonOf(status))));
  return {static_cast<grpc::StatusCode>(status.code()), MessageOf(status)};
}

std::string Arrival::Peer() const {
  const std::string peer = context.peer();  // Such as "ipv4:10.0.0.7:41234".
  if (peer.starts_with("unix")) return "unix";
  return absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
}

bool Arrival::NamesLease() const { return FindMetadata(context, wire::kLeaseKey).has_value(); }

absl::StatusOr<std::shared_ptr<Lease>> Arrival::FindLease() const {
  RETURN_IF_ERROR(engine.status());
  const auto token = FindMetadata(context, wire::kLeaseKey);
  if (!token) {
    return Error(Reason::kLeaseRequired,
                 "the call needs a lease: call OpenLease, and send its token as the metadata {}",
                 wire::kLeaseKey);
  }
  ASSIGN_OR_RETURN(auto lease, engine.leases().Authenticate(*token, principal.tenant));
  if (principal.role == Role::kReadOnly && !lease->options().read_only) {
    return Error(Reason::kPermissionDenied,
                 "the credentials are read-only, and the lease was opened with ones that were not");
  }
  lease->Renew();
  return lease;
}

void WaitWhileAttached(grpc::ServerContext& context, const std::stop_token& stop,
                       absl::FunctionRef<bool()> go_on) {
  // A blocked read would learn of the client's end at once, but would take turns at polling.
  while (go_on() && !context.IsCancelled() &&
         SleepUnlessStopped(std::chrono::milliseconds(100), stop)) {
  }
}

absl::StatusOr<std::unique_ptr<Call>> Call::Begin(const Arrival& arrival, std::string_view method) {
  ASSIGN_OR_RETURN(auto lease, arrival.FindLease());
  RETURN_IF_ERROR(lease->BeginCall());
  std::unique_ptr<Call> call(new Call(arrival, std::move(lease)));
  if (const auto text = FindMetadata(arrival.context, wire::kSequenceKey)) {
    ASSIGN_OR_RETURN(const Sequence sequence, Sequence::Parse(*text));
    ASSIGN_OR_RETURN(call->turn_,
                     call->lease_->sequencer().Begin(sequence, method, call->interrupt_));
    call->caller_.set_sequence_number(sequence.number);
  }
  return call;
}

Call::Call(const Arrival& arrival, std::shared_ptr<Lease> lease)
    : arrival_(arrival), lease_(std::move(lease)), caller_(arrival.engine, *lease_, interrupt_) {}

bool Call::Exchange(absl::FunctionRef<bool()> read_or_write) {
  // Nothing else ends a read or write that is blocked.
  const auto cancel = [this] { arrival_.context.TryCancel(); };
  const std::stop_callback on_lease_end(lease_->ended(), cancel);
  const std::stop_callback on_abandon(turn_ ? turn_->abandoned() : std::stop_token(), cancel);
  lease_->Unhold();
  const bool succeeded = read_or_write();
  lease_->Hold();
  return succeeded;
}

absl::Status Call::StreamError() {
  RETURN_IF_ERROR(Superseded());
  return Cancelled();
}

bool Call::IsFinal(const absl::Status& status) {
  const Reason reason = ReasonOf(status);
  return reason != Reason::kCancelled && reason != Reason::kIncompleteUpload;
}

absl::Status Call::Superseded() const {
  RETURN_IF_ERROR(caller_.engine().status());
  RETURN_IF_ERROR(lease_->status());
  if (turn_ && turn_->abandoned().stop_requested()) {
    return Error(Reason::kAbandoned, "the call was given up: a later one has arrived");
  }
  return absl::OkStatus();
}

absl::Status Call::Interrupted() const {
  RETURN_IF_ERROR(Superseded());
  const bool outlives_connection = turn_ && !ends_with_connection_;
  return outlives_connection || !arrival_.context.IsCancelled() ? absl::OkStatus() : Cancelled();
}

}  // namespace gpumemd::server
