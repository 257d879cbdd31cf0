#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "server/store/bundle.h"

namespace gpumemd::server {

// While one lives, and its name is not published, it is its owner's turn to build that name.
struct Claim {
  std::shared_ptr<void> turn;
};

// Each tenant's published names, and whose turn it is to work on one. Thread-safe. An expected
// version may be kAbsent.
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
  };

  explicit BundleTable(std::uint64_t bundles_per_tenant) : limit_(bundles_per_tenant) {}

  // Gives the bundle its name and a new version, and makes it current.
  absl::StatusOr<BundleInfo> Put(const Key& key, Bundle bundle,
                                 std::optional<std::uint64_t> expected);
  // Whether Put would be refused now.
  absl::Status Expect(const Key& key, std::optional<std::uint64_t> expected) const;
  // Puts the current version, in another place, in its own stead.
  absl::Status Replace(const Key& key, Bundle bundle);
  absl::Status Remove(const Key& key, std::optional<std::uint64_t> expected);

  absl::StatusOr<Entry> Get(const Key& key, std::optional<std::uint64_t> expected = {}) const;
  // The first `limit` whose names start with `prefix` and sort after `after`.
  std::vector<Entry> List(const std::string& tenant, const std::string& prefix = {},
                          const std::string& after = {}, std::size_t limit = SIZE_MAX) const;
  Totals TotalsOf(const std::string& tenant) const;

  // Null if there is still no later version at the deadline.
  absl::StatusOr<Entry> WaitForVersion(const Key& key, std::uint64_t after, Deadline deadline,
                                       Interrupt interrupt);
  // The bundle if there is one, else a claim; neither if it is another's turn until the deadline.
  using ClaimOutcome = std::variant<std::monostate, Entry, Claim>;
  absl::StatusOr<ClaimOutcome> TakeClaim(const Key& key, Deadline deadline, Interrupt interrupt);
  // Loads and moves of one name take turns, whoever has a claim: each holds the result meanwhile.
  absl::StatusOr<std::shared_ptr<void>> TakeTurn(const Key& key, Interrupt interrupt);

 private:
  // Whose turn it is, by a number that is never used again.
  using Turns = std::map<Key, std::uint64_t>;

  // These are called with mutex_ held.
  Entry Find(const Key& key) const;
  absl::Status CheckVersion(const Key& key, std::optional<std::uint64_t> expected) const;
  absl::Status CheckPut(const Key& key, std::optional<std::uint64_t> expected) const;
  // `entry` may be null. Returns the old one, to be dropped after the lock.
  Entry Exchange(const Key& key, Entry entry);
  std::shared_ptr<void> Grant(Turns& turns, const Key& key);

  const std::uint64_t limit_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::condition_variable changed_;
  std::map<Key, Entry> bundles_;
  std::map<std::string, Totals> totals_;
  std::uint64_t last_version_ = 0;
  Turns claims_;
  Turns workers_;
  std::uint64_t last_turn_ = 0;
};

}  // namespace gpumemd::server
