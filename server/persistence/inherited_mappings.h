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

  // Takes over a log's live mappings, unless the log of `key` has been adopted already. `unpacker`
  // has adopted the tenant's bundles.
  absl::Status Adopt(const std::string& key, const std::string& tenant,
                     RecordDescriptors descriptors, Unpacker& unpacker);

  // Drops the mappings that have ended, and returns whether there were any. No client tells this
  // daemon of an end, so whoever is about to count or to need their memory calls this.
  bool DropEnded();

  // The logs, by key. A log with no mapping left is returned once, as null, and then forgotten.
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
