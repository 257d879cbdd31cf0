#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "server/leases/lease_table.h"
#include "server/persistence/mapping_log.h"

namespace gpumemd::server {

// The mappings that clients made through earlier daemons. Each holds its storage and has a holder,
// as one of this daemon's does, until its client lets go. Thread-safe.
class InheritedMappings {
 public:
  // `leases` must outlive this.
  explicit InheritedMappings(LeaseTable& leases) : leases_(leases) {}

  // Takes over those of a log that are alive, unless it has the log of `key` already. `unpacker`
  // has adopted the tenant's bundles.
  absl::Status Adopt(const std::string& key, const std::string& tenant,
                     RecordDescriptors descriptors, Unpacker& unpacker);

  // Lets go of those that have ended. No client tells this daemon, so whoever is about to count or
  // to need their memory calls this. Returns whether there were any.
  bool DropEnded();

  // The logs, by key. One that has no mapping left is null, and is given only once.
  std::map<std::string, std::shared_ptr<MappingLog>> TakeLogs();

 private:
  struct Inherited {
    std::shared_ptr<MappingLog> log;
    std::map<std::uint64_t, Ticket> mappings;  // By lock offset.
  };

  LeaseTable& leases_;

  std::mutex mutex_;  // Guards what follows.
  std::map<std::string, Inherited> logs_;
};

}  // namespace gpumemd::server
