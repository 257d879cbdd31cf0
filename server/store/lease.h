#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/device/error_latch.h"
#include "server/memory/storage.h"
#include "server/store/bundle_table.h"
#include "server/store/export.h"
#include "server/store/id.h"
#include "server/store/open_writes.h"
#include "server/store/sequencer.h"
#include "server/store/tenant.h"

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

class CopyPlan;
using Plan = std::shared_ptr<const CopyPlan>;

// A stream that a client made.
struct UserStream {
  Device* device;
  std::shared_ptr<Timeline> timeline;
};

// The kind of id by which a lease's objects of type T go.
template <typename T>
constexpr Id::Kind kKindOf = std::is_same_v<T, View>     ? Id::Kind::kHandle
                             : std::is_same_v<T, Fence>  ? Id::Kind::kEvent
                             : std::is_same_v<T, Ticket> ? Id::Kind::kTicket
                             : std::is_same_v<T, Plan>   ? Id::Kind::kPlan
                             : std::is_same_v<T, Claim>  ? Id::Kind::kClaim
                                                         : Id::Kind::kStream;

// A client's lifetime, and all that it owns: handles (View), streams (UserStream), events
// (Fence), tickets, plans and claims. Thread-safe.
class Lease {
 public:
  using Clock = std::chrono::steady_clock;

  // What all leases share. All of it outlives them.
  struct Surroundings {
    Device& default_device;
    Executor& executor;
    const Limits& limits;
    TenantBudgets& budgets;
  };

  Lease(Id token, LeaseOptions options, Tenant& tenant, const Surroundings& surroundings);

  const Id& token() const { return token_; }
  const LeaseOptions& options() const { return options_; }
  Tenant& tenant() const { return tenant_; }
  const std::shared_ptr<Holder>& holder() const { return holder_; }
  const std::shared_ptr<Budget>& budget() const { return budget_; }
  OpenWrites& writes() { return writes_; }
  Sequencer& sequencer() { return sequencer_; }
  const std::shared_ptr<Timeline>& default_timeline() const { return default_timeline_; }

  // Starts the TTL again.
  void Renew() { renewed_ = Clock::now(); }
  // The TTL is suspended from each Hold to its Unhold.
  void Hold() { ++holds_; }
  void Unhold();
  bool Expired(Clock::time_point now) const;
  // The same, for KeepLease calls. Detach tells whether the lease should now end.
  absl::Status Attach();
  bool Detach();
  // The same, for other calls. A lease may have an eighth of its tenant's.
  absl::Status BeginCall();
  void EndCall();

  // Gives up all that the lease owns. `reason` is the error of every later call.
  void End(const absl::Status& reason);
  absl::Status status() const { return end_.status(); }
  std::stop_token ended() const { return end_.tripped(); }

  // Returns the object's new id. `call` is the sequence number of the call that made it, or 0.
  template <typename T>
  absl::StatusOr<std::string> Add(T object, std::uint64_t call);
  template <typename T>
  absl::StatusOr<T> Find(Secret secret) const;
  // Returns the object, if there was one.
  template <typename T>
  std::optional<T> Remove(Secret secret);
  // Removes all that `call` made.
  void Abandon(std::uint64_t call);

  std::size_t handle_count() const;
  // Makes the handles to storage that has moved refer to where it is now.
  void FollowMoves();

  Account account() const { return {options_.tenant, options_.read_only}; }
  // Storage that is made for bundles has arenas of its own.
  absl::StatusOr<std::shared_ptr<Arena>> ArenaFor(const std::shared_ptr<BlockPool>& pool,
                                                  bool for_bundle);
  // Waits for all of the lease's streams, destroyed ones too, and reports their first failure.
  absl::Status Synchronize(Interrupt interrupt);

 private:
  template <typename T>
  struct Owned {
    T object;
    std::uint64_t call;
  };
  template <typename T>
  using Table = absl::flat_hash_map<Secret, Owned<T>>;

  struct Possessions {
    std::tuple<Table<View>, Table<UserStream>, Table<Fence>, Table<Ticket>, Table<Plan>,
               Table<Claim>>
        tables;
    std::vector<std::shared_ptr<Timeline>> destroyed_streams;  // Until they have settled.
    absl::flat_hash_map<std::pair<BlockPool*, bool>, std::shared_ptr<Arena>> arenas;
    Charge charge;  // For the tables.
  };

  template <typename T>
  void RemoveMadeBy(const Table<T>& table, std::uint64_t call);

  const Id token_;
  const LeaseOptions options_;
  Tenant& tenant_;
  const Limits& limits_;
  const std::shared_ptr<Budget> budget_;
  const std::shared_ptr<Holder> holder_;
  const std::shared_ptr<Timeline> default_timeline_;
  Sequencer sequencer_;
  OpenWrites writes_{budget_};
  ErrorLatch end_;
  std::atomic<Clock::time_point> renewed_ = Clock::now();
  std::atomic<int> holds_ = 0;
  Tally attachments_;
  Tally calls_;

  mutable std::mutex mutex_;  // Guards what follows.
  SecretSource secrets_;
  Possessions owned_{.charge = Charge(budget_)};
};

}  // namespace gpumemd::server
