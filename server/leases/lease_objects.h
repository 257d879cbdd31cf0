#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/leases/claim.h"
#include "server/leases/export.h"
#include "server/leases/id.h"
#include "server/memory/storage.h"

namespace gpumemd::server {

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

// All that a lease owns: handles (View), streams (UserStream), events (Fence), tickets, plans and
// claims, and the arenas that its storage comes from. Thread-safe.
class LeaseObjects {
 public:
  // `limits` must outlive this. `holder` is told of each handle.
  LeaseObjects(Id token, Account account, const Limits& limits, std::shared_ptr<Budget> budget,
               std::shared_ptr<Holder> holder)
      : token_(token),
        account_(std::move(account)),
        limits_(limits),
        holder_(std::move(holder)),
        contents_{.charge = Charge(std::move(budget))} {}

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

  const Account& account() const { return account_; }
  // Storage that is made for bundles has arenas of its own.
  absl::StatusOr<std::shared_ptr<Arena>> ArenaFor(const std::shared_ptr<BlockPool>& pool,
                                                  bool for_bundle);
  // Of the streams that the client made, and of the destroyed ones that may still have work.
  std::vector<std::shared_ptr<Timeline>> Timelines() const;

  // Gives up everything. `reason` is the error of every later Add and ArenaFor.
  void Close(const absl::Status& reason);

 private:
  template <typename T>
  struct Owned {
    T object;
    std::uint64_t call;
  };
  template <typename T>
  using Table = absl::flat_hash_map<Secret, Owned<T>>;

  struct Contents {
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
  const Account account_;
  const Limits& limits_;
  const std::shared_ptr<Holder> holder_;

  mutable std::mutex mutex_;  // Guards what follows.
  absl::Status closed_;
  SecretSource secrets_;
  Contents contents_;
};

}  // namespace gpumemd::server
