#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "gpumemd/info.h"
#include "server/leases/id.h"
#include "server/memory/storage.h"
#include "server/tenancy/limits.h"

namespace gpumemd::server {

using StorageSet = absl::flat_hash_set<const Storage*>;

// Which storage one client holds. It keeps none alive: whoever adds a storage removes it before
// letting go. It outlives its lease for as long as the client has mappings. Thread-safe.
class Holder {
 public:
  enum class By : std::uint8_t { kHandle, kMapping };

  // `identity` needs only the fields that say who the client is.
  explicit Holder(LeaseInfo identity) : identity_(std::move(identity)) {}

  const LeaseInfo& identity() const { return identity_; }
  // Counts the client's tickets and mappings.
  BoundedCounter& exports() { return exports_; }

  // The byte of the tenant's lock file that a new mapping is to lock. One client's bytes are
  // adjacent, so that the kernel merges their locks. They start at a random offset, so that they
  // collide with no other client's, even of an earlier daemon.
  std::uint64_t NextLockOffset() { return ++last_lock_offset_; }

  void Add(By by, const Storage& storage);
  void Remove(By by, const Storage& storage);
  // Removes all handles, for good.
  void EndLease();

  LeaseInfo Describe() const;
  // Counts only `storages`. Nothing if it holds none of them.
  std::optional<LeaseInfo> Describe(const StorageSet& storages) const;
  // What it holds of one pool, apart from `excepted`.
  std::uint64_t BytesIn(const BlockPool& pool, const StorageSet& excepted) const;

 private:
  struct Holdings {
    absl::flat_hash_map<const Storage*, std::uint64_t> counts;
    absl::flat_hash_map<const Device*, std::uint64_t> bytes;
    std::uint64_t total_count = 0;
  };

  Holdings& holdings(By by) { return by == By::kHandle ? handles_ : mappings_; }
  static Holdings Among(const Holdings& holdings, const StorageSet& storages);
  LeaseInfo Summarize(const Holdings& handles, const Holdings& mappings) const;

  const LeaseInfo identity_;
  BoundedCounter exports_;
  std::atomic<std::uint64_t> last_lock_offset_ = SecretSource().Next64() >> 2;

  mutable std::mutex mutex_;  // Guards what follows.
  Holdings handles_;
  Holdings mappings_;
  bool ended_ = false;
};

}  // namespace gpumemd::server
