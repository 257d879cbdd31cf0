#include "server/dispatch/call.h"

#include "common/base/metadata.h"

namespace gpumemd::server {
namespace {

absl::Status Cancelled() { return Error(Reason::kCancelled, "the client cancelled the call"); }

}  // namespace

bool AuthenticatedCall::NamesLease() const { return context.Metadata(kLeaseKey).has_value(); }

absl::StatusOr<std::shared_ptr<Lease>> AuthenticatedCall::FindLease() const {
  RETURN_IF_ERROR(engine.status());
  const auto token = context.Metadata(kLeaseKey);
  if (!token) {
    return Error(Reason::kLeaseRequired,
                 "the call needs a lease: call OpenLease, and send its token as the metadata {}",
                 kLeaseKey);
  }
  ASSIGN_OR_RETURN(auto lease, engine.leases().Authenticate(*token, principal.tenant));
  if (principal.role == Role::kReadOnly && !lease->options().read_only) {
    return Error(Reason::kPermissionDenied,
                 "the credentials are read-only, and the lease was opened with ones that were not");
  }
  lease->Renew();
  return lease;
}

absl::Status AuthenticatedCall::ExpectMayMap() const {
  if (context.Peer() != "unix") {
    return Error(Reason::kNotLocal, "mapping needs the daemon's local socket, and this is TCP");
  }
  if (principal.may_map) return absl::OkStatus();
  return Error(Reason::kPermissionDenied, "tenant {} may not map memory", Quote(principal.tenant));
}

absl::StatusOr<std::unique_ptr<Call>> Call::Begin(const AuthenticatedCall& authenticated,
                                                  std::string_view method) {
  ASSIGN_OR_RETURN(auto lease, authenticated.FindLease());
  RETURN_IF_ERROR(lease->BeginCall());
  std::unique_ptr<Call> call(new Call(authenticated, std::move(lease)));
  if (const auto text = authenticated.context.Metadata(kSequenceKey)) {
    ASSIGN_OR_RETURN(const Sequence sequence, Sequence::Parse(*text));
    ASSIGN_OR_RETURN(call->execution_,
                     call->lease_->sequencer().Begin(sequence, method, call->interrupt_));
    call->caller_.set_sequence_number(sequence.number);
  }
  return call;
}

Call::Call(const AuthenticatedCall& authenticated, std::shared_ptr<Lease> lease)
    : authenticated_(authenticated),
      lease_(std::move(lease)),
      caller_(authenticated.engine, *lease_, interrupt_) {}

bool Call::Exchange(absl::FunctionRef<bool()> read_or_write) {
  // Nothing else ends a read or write that is blocked.
  const auto cancel = [this] { authenticated_.context.Cancel(); };
  const std::stop_callback on_lease_end(lease_->ended(), cancel);
  const std::stop_callback on_abandon(execution_ ? execution_->abandoned() : std::stop_token(),
                                      cancel);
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
  if (execution_ && execution_->abandoned().stop_requested()) {
    return Error(Reason::kAbandoned, "the call was given up: a later one has arrived");
  }
  return absl::OkStatus();
}

absl::Status Call::Interrupted() const {
  RETURN_IF_ERROR(Superseded());
  const bool outlives_connection = execution_ && !ends_with_connection_;
  return outlives_connection || !authenticated_.context.IsCancelled() ? absl::OkStatus()
                                                                      : Cancelled();
}

}  // namespace gpumemd::server
