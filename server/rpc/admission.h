#pragma once

#include <google/protobuf/message.h>

#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "server/rpc/call.h"

namespace gpumemd::server {

class Access;
class Metrics;

// What happens around every call of the daemon's service: its credentials and role are checked, it
// is counted against the limits, and its outcome is measured. Thread-safe.
class Admission {
 public:
  struct Method {
    std::string_view name;  // A constant, such as "Allocate".
    Role needed;
  };
  using Body = absl::FunctionRef<absl::Status(const Arrival&)>;
  using LeasedBody = absl::FunctionRef<absl::Status(Call&)>;
  using Response = google::protobuf::Message;

  // All three must outlive this. `metrics` may be null.
  Admission(Engine& engine, Access& access, Metrics* metrics)
      : engine_(engine), access_(access), metrics_(metrics) {}

  // Runs `body` if the caller has the role. The others add to this; by itself it counts nothing.
  grpc::Status Admit(Method method, grpc::ServerContext& context, Body body) const;
  // For a call that needs a lease.
  grpc::Status WithLease(Method method, grpc::ServerContext& context, LeasedBody body) const;
  // The same for a unary one. If it is a repetition, `response` is filled as the original's was.
  grpc::Status Unary(Method method, grpc::ServerContext& context, Response& response,
                     LeasedBody body) const;
  // As Unary if the call names a lease. If not, it is counted apart from the calls of leases.
  grpc::Status LeaseOptional(Method method, grpc::ServerContext& context, Response& response,
                             Body body);

 private:
  Tally& LeaselessCallsOf(const std::string& tenant);

  Engine& engine_;
  Access& access_;
  Metrics* const metrics_;

  std::mutex mutex_;  // Guards what follows.
  std::map<std::string, Tally> leaseless_calls_;
};

// Export needs more than a role.
absl::Status ExpectMayMap(const Arrival& arrival);

}  // namespace gpumemd::server
