#include "server/persistence/inherited_mappings.h"

#include "common/status.h"

namespace gpumemd::server {

absl::Status InheritedMappings::Adopt(const std::string& key, const std::string& tenant,
                                      RecordDescriptors descriptors, Unpacker& unpacker) {
  const std::lock_guard lock(mutex_);
  if (logs_.contains(key)) return absl::OkStatus();
  Inherited inherited;
  ASSIGN_OR_RETURN(inherited.log, MappingLog::Adopt(std::move(descriptors)));
  ASSIGN_OR_RETURN(auto mappings, inherited.log->Read());

  std::map<std::uint64_t, std::shared_ptr<Holder>> holders;  // By their earlier ids.
  for (auto& [lock_offset, mapping] : mappings) {
    std::vector<View> views;
    for (const MappedStorage& mapped : mapping.storages) {
      // One on a device that this daemon lacks takes none of its memory.
      if (auto storage = unpacker.Adopt(tenant, mapped); storage.ok()) views.emplace_back(*storage);
    }
    mapping.holder.tenant = tenant;
    std::shared_ptr<Holder>& holder = holders[mapping.holder.id];
    if (!holder) holder = leases_.AddEndedHolder(mapping.holder);
    ASSIGN_OR_RETURN(inherited.mappings[lock_offset], Export::Create(views, holder, {}));
  }
  logs_.emplace(key, std::move(inherited));
  return absl::OkStatus();
}

bool InheritedMappings::DropEnded() {
  std::size_t ended = 0;
  const std::lock_guard lock(mutex_);
  for (auto& [key, inherited] : logs_) {
    ended += std::erase_if(inherited.mappings, [&log = *inherited.log](const auto& entry) {
      return !log.IsAlive(entry.first);
    });
  }
  return ended > 0;
}

std::map<std::string, std::shared_ptr<MappingLog>> InheritedMappings::TakeLogs() {
  DropEnded();
  std::map<std::string, std::shared_ptr<MappingLog>> logs;
  const std::lock_guard lock(mutex_);
  for (const auto& [key, inherited] : logs_) {
    logs[key] = inherited.mappings.empty() ? nullptr : inherited.log;
  }
  std::erase_if(logs_, [](const auto& entry) { return entry.second.mappings.empty(); });
  return logs;
}

}  // namespace gpumemd::server
