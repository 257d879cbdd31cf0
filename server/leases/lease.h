#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <stop_token>
#include <string>

#include "server/leases/lease_objects.h"
#include "server/leases/offers.h"
#include "server/leases/open_writes.h"
#include "server/leases/sequencer.h"
#include "server/sync/error_latch.h"
#include "server/tenancy/tenant.h"

namespace gpumemd::server {

struct LeaseOptions {
  std::string tenant;
  std::string label;
  std::chrono::milliseconds ttl{0};
  bool end_on_disconnect = false;
  std::string peer = {};
  // It may write only to staging storage of its own.
  bool read_only = false;
};

// A client's lifetime in the daemon, and its calls. Thread-safe.
class Lease {
 public:
  using Clock = std::chrono::steady_clock;

  // What all leases share. All of it outlives them.
  struct Dependencies {
    Device& default_device;
    Executor& executor;
    const Limits& limits;
    TenantBudgets& budgets;
  };

  Lease(Id token, LeaseOptions options, Tenant& tenant, const Dependencies& dependencies);

  const Id& token() const { return token_; }
  const LeaseOptions& options() const { return options_; }
  Tenant& tenant() const { return tenant_; }
  const std::shared_ptr<Holder>& holder() const { return holder_; }
  const std::shared_ptr<Budget>& budget() const { return budget_; }
  LeaseObjects& objects() { return objects_; }
  BoundedCounter& rings() { return rings_; }
  OpenWrites& writes() { return writes_; }
  Offers& offers() { return offers_; }
  Sequencer& sequencer() { return sequencer_; }
  const std::shared_ptr<Timeline>& default_timeline() const { return default_timeline_; }

  // Starts the TTL again.
  void Renew() { renewed_ = Clock::now(); }
  // The TTL is suspended from each Hold to its Unhold.
  void Hold() { ++holds_; }
  void Unhold();
  // When it expires unless it is renewed; while it is held, the earliest that it could.
  Clock::time_point Expiry(Clock::time_point now) const;
  // Count KeepLease calls. Detach tells whether the lease should now end.
  absl::Status Attach();
  bool Detach();
  // Count a call, and suspend the TTL during it. A lease may have an eighth of its tenant's calls.
  absl::Status BeginCall();
  void EndCall();

  // Gives up all that the lease owns. `reason` is the error of every later call.
  void End(const absl::Status& reason);
  absl::Status status() const { return end_.status(); }
  std::stop_token ended() const { return end_.tripped(); }

  // Waits for all of the lease's streams, destroyed ones too, and reports their first failure.
  absl::Status Synchronize(Interrupt interrupt);

 private:
  const Id token_;
  const LeaseOptions options_;
  Tenant& tenant_;
  const Limits& limits_;
  const std::shared_ptr<Budget> budget_;
  const std::shared_ptr<Holder> holder_;
  const std::shared_ptr<Timeline> default_timeline_;
  LeaseObjects objects_;
  Sequencer sequencer_;
  OpenWrites writes_{budget_};
  Offers offers_{limits_.exports, budget_};
  ErrorLatch end_;
  std::atomic<Clock::time_point> renewed_ = Clock::now();
  std::atomic<int> holds_ = 0;
  BoundedCounter attachments_;
  BoundedCounter calls_;
  BoundedCounter rings_;
};

}  // namespace gpumemd::server
