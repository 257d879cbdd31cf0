#include "server/leases/holder.h"

namespace gpumemd::server {

void Holder::Add(By by, const Storage& storage) {
  const std::lock_guard lock(mutex_);
  Holdings& held = holdings(by);
  ++held.total_count;
  if (++held.counts[&storage] == 1) {
    held.bytes[&storage.device()] += storage.size();
    storage.AddUser();
  }
}

void Holder::Remove(By by, const Storage& storage) {
  const std::lock_guard lock(mutex_);
  Holdings& held = holdings(by);
  --held.total_count;
  if (const auto entry = held.counts.find(&storage); --entry->second == 0) {
    held.counts.erase(entry);
    held.bytes[&storage.device()] -= storage.size();
    storage.RemoveUser();
  }
}

void Holder::EndLease() {
  const std::lock_guard lock(mutex_);
  for (const auto& [storage, count] : handles_.counts) storage->RemoveUser();
  handles_ = {};
  ended_ = true;
}

LeaseInfo Holder::Describe() const {
  const std::lock_guard lock(mutex_);
  return Summarize(handles_, mappings_);
}

std::optional<LeaseInfo> Holder::Describe(const StorageSet& storages) const {
  const std::lock_guard lock(mutex_);
  const Holdings handles = Among(handles_, storages);
  const Holdings mappings = Among(mappings_, storages);
  if (handles.total_count + mappings.total_count == 0) return std::nullopt;
  return Summarize(handles, mappings);
}

std::uint64_t Holder::BytesIn(const BlockPool& pool, const StorageSet& excepted) const {
  std::uint64_t bytes = 0;
  const auto add = [&](const Storage* storage) {
    if (storage->pool().get() == &pool && !excepted.contains(storage)) bytes += storage->size();
  };
  const std::lock_guard lock(mutex_);
  for (const auto& [storage, count] : handles_.counts) add(storage);
  for (const auto& [storage, count] : mappings_.counts) {
    if (!handles_.counts.contains(storage)) add(storage);
  }
  return bytes;
}

Holder::Holdings Holder::Among(const Holdings& holdings, const StorageSet& storages) {
  Holdings sums;
  const auto add = [&sums](const auto& entry) {
    sums.total_count += entry.second;
    sums.bytes[&entry.first->device()] += entry.first->size();
  };
  // Either may have a million entries.
  if (holdings.counts.size() < storages.size()) {
    for (const auto& entry : holdings.counts) {
      if (storages.contains(entry.first)) add(entry);
    }
  } else {
    for (const Storage* storage : storages) {
      if (const auto entry = holdings.counts.find(storage); entry != holdings.counts.end()) {
        add(*entry);
      }
    }
  }
  return sums;
}

LeaseInfo Holder::Summarize(const Holdings& handles, const Holdings& mappings) const {
  const auto by_id = [](const Holdings& holdings) {
    std::map<std::string, std::uint64_t> sizes;
    for (const auto& [device, bytes] : holdings.bytes) {
      if (bytes > 0) sizes[device->info().id] = bytes;
    }
    return sizes;
  };
  LeaseInfo info = identity_;
  info.handles = handles.total_count;
  info.held_bytes = by_id(handles);
  info.mapped_bytes = by_id(mappings);
  info.ended = ended_;
  return info;
}

}  // namespace gpumemd::server
