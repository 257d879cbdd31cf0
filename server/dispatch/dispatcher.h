#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "server/dispatch/call.h"

namespace gpumemd::server {

// What happens around every call, whichever transport it came by: its credentials and role are
// checked, it is counted against the limits, a repetition is answered as the original was, and its
// outcome is measured. Thread-safe.
class Dispatcher {
 public:
  struct Method {
    std::string_view name;  // A constant, such as "Allocate".
    Role needed;
  };
  // Saves and restores the reply that a call's body fills, so that a repeated call gets the same.
  struct Reply {
    absl::FunctionRef<std::string()> save;
    absl::FunctionRef<bool(const std::string&)> restore;
  };
  using Body = absl::FunctionRef<absl::Status(const AuthenticatedCall&)>;
  using LeasedBody = absl::FunctionRef<absl::Status(Call&)>;

  using Identity = absl::StatusOr<std::shared_ptr<const Principal>>;
  using Identifier = std::function<Identity(const CallContext&)>;
  using Observer = std::function<void(std::string_view method, const absl::Status&,
                                      std::chrono::duration<double>)>;

  // `engine` must outlive this. `observe` may be empty.
  Dispatcher(Engine& engine, Identifier identify, Observer observe = {})
      : engine_(engine), identify_(std::move(identify)), observe_(std::move(observe)) {}

  Engine& engine() const { return engine_; }
  // Whom the call's credentials stand for now.
  Identity Identify(const CallContext& context) const { return identify_(context); }

  // Runs `body` if the caller has the role. The call counts against no limit.
  absl::Status Admit(Method method, CallContext& context, Body body) const;
  // Runs `body` as a call of the lease that the metadata names.
  absl::Status WithLease(Method method, CallContext& context, LeasedBody body) const;
  // As WithLease, unless the call has run before: then restores the original's reply.
  absl::Status Unary(Method method, CallContext& context, Reply reply, LeasedBody body) const;
  // As Unary if the call names a lease. If not, it is counted apart from the calls of leases.
  absl::Status LeaseOptional(Method method, CallContext& context, Reply reply, Body body);

 private:
  BoundedCounter& LeaselessCallsOf(const std::string& tenant);

  Engine& engine_;
  const Identifier identify_;
  const Observer observe_;

  std::mutex mutex_;  // Guards what follows.
  std::map<std::string, BoundedCounter> leaseless_calls_;
};

}  // namespace gpumemd::server
