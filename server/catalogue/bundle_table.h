#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "server/catalogue/bundle.h"
#include "server/leases/claim.h"

namespace gpumemd::server {

// Each tenant's published names, with their claims and locks. Thread-safe. An expected version may
// be kAbsent.
class BundleTable {
 public:
  using Entry = std::shared_ptr<const Bundle>;
  using Deadline = std::chrono::steady_clock::time_point;

  struct Key {
    std::string tenant;
    std::string name;
    auto operator<=>(const Key&) const = default;
  };

  struct Totals {
    std::uint64_t bundles = 0;
    std::uint64_t bytes = 0;
    std::uint64_t host_bytes = 0;
    std::uint64_t unkept = 0;   // The keeper's record is not up to date.
    std::uint64_t at_risk = 0;  // Unkept, and neither on disk nor only at its source.
  };

  // Hears of each change, one at a time, before it takes effect.
  class Journal {
   public:
    virtual ~Journal() = default;
    // `bundle` is null for a removal. Returns whether the change is kept; an error refuses it.
    virtual absl::StatusOr<bool> Write(const Key& key, const Bundle* bundle) = 0;
    // Whether it has something under a name, which the table perhaps lacks.
    virtual bool Has(const Key& key) const = 0;
  };

  // `budgets` must outlive the table.
  BundleTable(std::uint64_t bundles_per_tenant, TenantBudgets& budgets)
      : limit_(bundles_per_tenant), budgets_(budgets) {}

  // How many names a tenant may have.
  std::uint64_t limit() const { return std::min(limit_, capacity_.load()); }
  // Says how many bundles the keeper has room for.
  void SetCapacity(std::uint64_t bundles) { capacity_ = bundles; }

  // Gives the bundle its name and a new version, and makes it current. A lock stays on the name.
  absl::StatusOr<BundleInfo> Put(const Key& key, Bundle bundle,
                                 std::optional<std::uint64_t> expected);
  // Whether Put would be refused now.
  absl::Status Expect(const Key& key, std::optional<std::uint64_t> expected) const;
  // Replaces a bundle with what `change` makes of it, and keeps its version, which must be current.
  // `change` must not call the table; an error from it refuses the change.
  absl::StatusOr<Entry> Update(const Key& key, std::uint64_t version,
                               absl::FunctionRef<absl::Status(Bundle&)> change);
  // Returns whether the removal is kept.
  absl::StatusOr<bool> Remove(const Key& key, std::optional<std::uint64_t> expected);
  // Removes a version whose files are damaged, and leaves those where they are.
  absl::Status Forget(const Key& key, std::uint64_t version);

  // The two journals: the keeper and the state folder. Each may be null, and must live until it is
  // replaced.
  void SetKeeper(Journal* keeper);
  void SetStore(Journal* store);
  // Adds a bundle of an earlier daemon with the version that it has, unless the name exists.
  void Adopt(const Key& key, Bundle bundle);
  // Adds a bundle from the state folder. If the table has an older version, it replaces that; if it
  // has the same version, that gains the disk copy.
  void AdoptStored(const Key& key, Bundle bundle);
  // Tells the keeper again what a name is now.
  absl::Status Rewrite(const Key& key);
  // Says that the keeper has lost everything, and returns all names.
  std::vector<Key> MarkAllUnkept();

  absl::StatusOr<Entry> Get(const Key& key, std::optional<std::uint64_t> expected = {}) const;
  // The first `limit` whose names start with `prefix` and sort after `after`.
  std::vector<Entry> List(const std::string& tenant, const std::string& prefix = {},
                          const std::string& after = {}, std::size_t limit = SIZE_MAX) const;
  // The names of all tenants' bundles that `matches`, which must not call the table.
  std::vector<Key> KeysWhere(absl::FunctionRef<bool(const Bundle&)> matches) const;
  // The tenants that have had a bundle.
  std::set<std::string> Tenants() const;
  Totals TotalsOf(const std::string& tenant) const;

  // Waits for any version but `after`. Null if there is still none at the deadline.
  absl::StatusOr<Entry> WaitForVersion(const Key& key, std::uint64_t after, Deadline deadline,
                                       Interrupt interrupt);
  // The bundle if there is one, else a claim; neither if another has the claim until the deadline.
  using ClaimOutcome = std::variant<std::monostate, Entry, Claim>;
  absl::StatusOr<ClaimOutcome> TakeClaim(const Key& key, Deadline deadline, Interrupt interrupt);
  // Locks a name against other loads and moves while the result lives. Claims do not affect this.
  absl::StatusOr<std::shared_ptr<void>> LockName(const Key& key, Interrupt interrupt);

 private:
  // The current grant of a claim or lock on each name, by a number that is never used again.
  using Grants = std::map<Key, std::uint64_t>;

  // These are called with commit_mutex_ held.
  // `entry` may be null. The old one goes to `old`, to be dropped after the locks.
  absl::StatusOr<bool> Commit(const Key& key, const Entry& entry, Entry& old, Journal* store);
  absl::StatusOr<bool> WriteJournals(const Key& key, const Bundle* bundle, const Bundle* before,
                                     Journal* store);
  void NoteAdopted(const Bundle& bundle);
  std::uint64_t NextVersion(std::chrono::system_clock::time_point now);
  Charge& ChargeOf(const std::string& tenant);

  // These are called with mutex_ held.
  Entry Find(const Key& key) const;
  absl::Status CheckVersion(const Key& key, std::optional<std::uint64_t> expected) const;
  void Exchange(const Key& key, const Entry& entry, bool kept);
  std::shared_ptr<void> Grant(Grants& grants, const Key& key);

  const std::uint64_t limit_;
  std::atomic<std::uint64_t> capacity_ = UINT64_MAX;
  TenantBudgets& budgets_;

  // Held throughout a change, so that readers need not wait for journals. Guards what follows.
  std::mutex commit_mutex_;
  Journal* keeper_ = nullptr;
  Journal* store_ = nullptr;
  std::uint64_t last_version_ = 0;
  bool last_version_adopted_ = false;
  std::map<std::string, Charge> charges_;  // By tenant.

  mutable std::mutex mutex_;  // Guards what follows.
  std::condition_variable changed_;
  std::map<Key, Entry> bundles_;
  std::map<std::string, Totals> totals_;
  Grants claims_;
  Grants name_locks_;
  std::uint64_t last_grant_ = 0;
};

}  // namespace gpumemd::server
