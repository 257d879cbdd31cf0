// What a tenant's clients have mapped, in a form that outlives the daemon. docs/formats.md has
// the format, which every later release must go on reading.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "server/leases/export.h"
#include "server/persistence/record_descriptors.h"

namespace gpumemd::server {

// Two files, which the keeper holds. The daemon lists each mapping in one, before it hands out its
// blocks. The client locks a byte of the other while the mapping lasts. So a later daemon knows
// which are alive without asking any client, which may be paused or have closed its lease.
// Thread-safe.
class MappingLog : public std::enable_shared_from_this<MappingLog> {
 public:
  struct Mapping {
    LeaseInfo holder;
    std::vector<MappedStorage> storages;
  };

  static absl::StatusOr<std::shared_ptr<MappingLog>> Create();
  // Takes over an earlier daemon's log, from the descriptors that its Pack gave.
  static absl::StatusOr<std::shared_ptr<MappingLog>> Adopt(RecordDescriptors descriptors);

  absl::StatusOr<RecordDescriptors> Pack() const;

  // Opens the lock file anew, so that the descriptor's locks are shared with no other.
  absl::StatusOr<UniqueFd> OpenLocks() const;

  // Lists a mapping whose blocks are marked. Its entries may be overwritten once the result is
  // gone.
  absl::StatusOr<std::shared_ptr<void>> Add(const Export& mapping);

  bool IsAlive(std::uint64_t lock_offset) const;

  // The mappings that are alive, by their lock offsets.
  absl::StatusOr<std::map<std::uint64_t, Mapping>> Read() const;

 private:
  MappingLog(UniqueFd entries, UniqueFd locks)
      : entries_(std::move(entries)), locks_(std::move(locks)) {}

  std::uint64_t TakeSlot();

  const UniqueFd entries_;
  const UniqueFd locks_;

  std::mutex mutex_;  // Guards what follows.
  std::uint64_t slots_ = 0;
  std::vector<std::uint64_t> free_slots_;
};

}  // namespace gpumemd::server
