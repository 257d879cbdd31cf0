#pragma once

#include <any>
#include <functional>
#include <memory>
#include <string_view>

#include "common/status.h"
#include "server/dispatch/call_context.h"
#include "server/engine/caller.h"

namespace gpumemd::server {

// A call whose caller is known, whether or not it names a lease.
struct AuthenticatedCall {
  bool NamesLease() const;
  // The lease that its metadata names, if that is for the principal to use. It is renewed.
  absl::StatusOr<std::shared_ptr<Lease>> FindLease() const;
  // Fails unless the call came by the local socket, from a tenant that may map memory.
  absl::Status ExpectMayMap() const;

  Engine& engine;
  const Principal& principal;
  CallContext& context;
};

// One call of a lease: what interrupts it, and whether it has run before. Not thread-safe.
class Call {
 public:
  // `method` must be a constant. May wait for earlier calls of the lease.
  static absl::StatusOr<std::unique_ptr<Call>> Begin(const AuthenticatedCall& authenticated,
                                                     std::string_view method);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { lease_->EndCall(); }

  const AuthenticatedCall& authenticated() const { return authenticated_; }
  const std::shared_ptr<Lease>& lease() const { return lease_; }
  Caller& caller() { return caller_; }
  // Whether it can be repeated, so that Once keeps its result.
  bool sequenced() const { return execution_ != nullptr; }
  // A call with a sequence number outlives its connection, so that a repetition can join it. This
  // is for those that should rather stop, and start afresh if they are repeated.
  void EndWithConnection() { ends_with_connection_ = true; }

  // Runs `body`, unless this call repeats one that has run: then returns that one's result.
  template <typename T>
  absl::StatusOr<T> Once(absl::FunctionRef<absl::StatusOr<T>()> body) {
    if (execution_ && execution_->outcome()) {
      RETURN_IF_ERROR(*execution_->outcome());
      return std::any_cast<T>(**execution_->outcome());
    }
    absl::StatusOr<T> result = body();
    if (execution_ && IsFinal(result.status())) {
      execution_->Keep(result.ok() ? Sequencer::Outcome(*result) : result.status());
    }
    return result;
  }

  // Lets later calls of the lease run without waiting for this one, which must change nothing more.
  // It is for a call that writes to its client, as a write to a stalled client cannot be cancelled.
  void LeaveSequence() { execution_.reset(); }
  // Runs one read or write of a stream. As the client may have vanished, the lease's TTL runs
  // meanwhile, and the call is cancelled if the lease ends or the client abandons the call.
  bool Exchange(absl::FunctionRef<bool()> read_or_write);
  // An error if the call must not go on, whatever the state of its connection.
  absl::Status Superseded() const;
  // Why a read or write of the stream failed.
  absl::Status StreamError();

 private:
  Call(const AuthenticatedCall& authenticated, std::shared_ptr<Lease> lease);

  // Whether a repetition should get this result, rather than run again.
  static bool IsFinal(const absl::Status& status);
  absl::Status Interrupted() const;

  const AuthenticatedCall authenticated_;
  const std::shared_ptr<Lease> lease_;
  std::unique_ptr<Sequencer::Execution> execution_;  // Null without a sequence number.
  bool ends_with_connection_ = false;
  const std::function<absl::Status()> interrupt_ = [this] { return Interrupted(); };
  Caller caller_;
};

}  // namespace gpumemd::server
