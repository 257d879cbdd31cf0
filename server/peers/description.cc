#include "server/peers/description.h"

#include <algorithm>
#include <set>

#include "common/status.h"
#include "server/persistence/record.h"

namespace gpumemd::server {
namespace {

// What the daemon's own allocations ensure, and Record::Decode does not.
bool IsLaidOutSoundly(const Record& record) {
  std::set<std::uint64_t> used;
  for (const Record::Buffer& buffer : record.buffers) used.insert(buffer.storage);
  std::vector<Record::Storage> storages = record.storages;
  std::erase_if(storages, [](const Record::Storage& storage) { return storage.size == 0; });
  std::ranges::sort(storages, {},
                    [](const auto& storage) { return std::pair(storage.block, storage.offset); });
  const auto overlaps = [](const Record::Storage& first, const Record::Storage& next) {
    return first.block == next.block && first.offset + first.size > next.offset;
  };
  const auto is_aligned = [](const Record::Storage& storage) {
    return storage.offset % Chunk::kAlignment == 0;
  };
  return used.size() == record.storages.size() && std::ranges::all_of(storages, is_aligned) &&
         std::ranges::adjacent_find(storages, overlaps) == storages.end();
}

// The device for each buffer.
std::vector<std::string> ChooseDevices(const Record& record, const std::vector<std::string>& homes,
                                       const std::string& device) {
  const std::vector<bool> movable =
      Bundle{.manifest = record.manifest}.MovableBuffers(homes.size());
  std::set<std::uint64_t> moving;
  std::set<std::string> distinct;
  for (std::size_t i = 0; i < homes.size(); ++i) {
    if (!movable[i]) continue;
    moving.insert(record.buffers[i].storage);
    distinct.insert(homes[i]);
  }
  std::vector<std::string> devices = homes;
  for (std::size_t i = 0; i < homes.size(); ++i) {
    if (!moving.contains(record.buffers[i].storage)) {
      devices[i] = "cpu";
    } else if (!device.empty() || distinct.size() == 1) {
      devices[i] = device;
    }
  }
  return devices;
}

}  // namespace

Description Describe(const BundleChunks& bundle) {
  Record record = Record::Of(bundle.bundle());
  record.source_path = record.fingerprint = "";
  record.locked = record.follows = false;
  record.added_keys.clear();
  Description description{bundle.content().digests().value_or(Content::Digests()).of_bundle,
                          record.Encode()};
  for (const auto& home : bundle.bundle().homes)
    description.devices.push_back(home->device().info().id);
  return description;
}

absl::StatusOr<Bundle> PlanCopy(const Description& description, const Pools& pools,
                                const std::string& device, const Limits& limits) {
  ASSIGN_OR_RETURN(Record record, Record::Decode(description.record));
  RETURN_IF_ERROR(ValidateManifest(*record.manifest, limits));
  if (description.devices.size() != record.buffers.size() || !IsLaidOutSoundly(record)) {
    return Error(Reason::kBadFile, "its layout is malformed");
  }
  const std::vector<std::string> devices = ChooseDevices(record, description.devices, device);
  std::vector<std::shared_ptr<BlockPool>> block_pools(record.blocks.size());
  for (std::size_t i = 0; i < devices.size(); ++i) {
    auto pool = pools.FindPool(devices[i], /*pinned=*/false);
    RETURN_IF_ERROR(
        Annotate(pool.status(), "it lies on several devices, so name one to put it all on"));
    Record::Storage& storage = record.storages[record.buffers[i].storage];
    if (storage.size > 0) {
      if (!block_pools[storage.block]) block_pools[storage.block] = *pool;
      pool = block_pools[storage.block];
    }
    storage.place = record.buffers[i].home = Record::PoolId::Of(**pool);
  }
  ASSIGN_OR_RETURN(Bundle bundle, record.ToBundle("", pools));
  // Only the content is the other daemon's.
  bundle.info = {.device_bytes = bundle.info.device_bytes};
  return bundle;
}

}  // namespace gpumemd::server
