#include "server/persistence/record_descriptors.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

using std::chrono::microseconds;

Record::PoolId PlaceOf(const BlockPool& pool) { return {pool.device().info().uuid, pool.pinned()}; }

absl::StatusOr<UniqueFd> WriteFile(std::string_view bytes) {
  UniqueFd file(::memfd_create("gpumemd-record", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  while (file && !bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(file.get(), bytes.data(), bytes.size()));
    if (written <= 0) break;
    bytes.remove_prefix(written);
  }
  constexpr int kSeals = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
  if (bytes.empty() && ::fcntl(file.get(), F_ADD_SEALS, kSeals) == 0) return file;
  return SystemError("cannot write the bundle's record");
}

absl::StatusOr<std::string> ReadFile(const UniqueFd& file) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) return SystemError("cannot read its record");
  std::string bytes(status.st_size, '\0');
  for (off_t done = 0; done < status.st_size;) {
    const ssize_t read =
        TEMP_FAILURE_RETRY(::pread(file.get(), &bytes[done], bytes.size() - done, done));
    if (read <= 0) return SystemError("cannot read its record");
    done += read;
  }
  return bytes;
}

}  // namespace

absl::StatusOr<RecordDescriptors> Pack(const Bundle& bundle) {
  const auto published = std::chrono::floor<microseconds>(bundle.info.published);
  Record record{
      .version = bundle.info.version,
      .published_unix_us = static_cast<std::uint64_t>(published.time_since_epoch().count()),
      .source_path = bundle.info.source_path,
      .fingerprint = bundle.fingerprint,
      .manifest = bundle.manifest};
  RecordDescriptors descriptors(1);
  absl::flat_hash_map<const Block*, std::size_t> blocks;
  absl::flat_hash_map<const Storage*, std::size_t> storages;
  for (std::size_t i = 0; i < bundle.buffers.size(); ++i) {
    const View& buffer = bundle.buffers[i];
    const Storage& storage = *buffer.storage();
    const auto [index, is_new] = storages.emplace(&storage, storages.size());
    record.buffers.push_back(
        {index->second, buffer.offset(), buffer.size(), PlaceOf(*bundle.homes[i])});
    if (!is_new) continue;
    Record::Storage& stored = record.storages.emplace_back();
    stored = {.place = PlaceOf(*storage.pool()), .size = storage.size()};
    if (!storage.allocation()) continue;

    Allocation& allocation = *storage.allocation();
    const auto [block, is_new_block] = blocks.emplace(&allocation.block(), blocks.size());
    stored.block = block->second;
    stored.offset = allocation.offset();
    allocation.MarkKept();
    if (!is_new_block) continue;
    record.blocks.push_back({allocation.block_name(), allocation.block().size()});
    ASSIGN_OR_RETURN(descriptors.emplace_back(), allocation.block().Export(/*writable=*/true));
  }
  ASSIGN_OR_RETURN(descriptors.front(), WriteFile(record.Encode()));
  return descriptors;
}

absl::StatusOr<Bundle> Unpacker::Unpack(const std::string& tenant, const std::string& name,
                                        RecordDescriptors descriptors) {
  // What a failure has adopted must not take the room of later bundles.
  absl::Cleanup give_back = [this] {
    std::erase_if(blocks_, [](const auto& block) {
      return std::ranges::all_of(block.second.storages,
                                 [](const auto& storage) { return storage.second.expired(); });
    });
  };
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(descriptors.front()));
  ASSIGN_OR_RETURN(const Record record, Record::Decode(bytes));
  if (descriptors.size() - 1 != record.blocks.size()) {
    return Error(Reason::kBadFile, "its record lists {} blocks, and the keeper has {}",
                 record.blocks.size(), descriptors.size() - 1);
  }
  std::vector<View> storages;
  for (const Record::Storage& stored : record.storages) {
    ASSIGN_OR_RETURN(auto storage, Adopt(tenant, record, stored, descriptors));
    storages.emplace_back(std::move(storage));
  }

  Bundle bundle{.info = {.name = name,
                         .version = record.version,
                         .tensor_count = record.manifest->CountTensors(),
                         .source_path = record.source_path},
                .manifest = record.manifest,
                .fingerprint = record.fingerprint};
  bundle.info.published += microseconds(record.published_unix_us);
  std::vector<View> buffers;
  for (const Record::Buffer& stored : record.buffers) {
    ASSIGN_OR_RETURN(View buffer,
                     storages[stored.storage].Slice(stored.offset, stored.size, "a buffer"));
    // One that was moved off a GPU that has gone is at home where it is.
    bundle.homes.push_back(PoolAt(stored.home).value_or(buffer.storage()->pool()));
    buffers.push_back(std::move(buffer));
  }
  bundle.SetBuffers(buffers);
  std::move(give_back).Cancel();
  return bundle;
}

absl::StatusOr<std::shared_ptr<BlockPool>> Unpacker::PoolAt(const Record::PoolId& place) const {
  // An empty name would stand for the default device.
  return pools_.FindPool(place.device_uuid.empty() ? "?" : place.device_uuid, place.pinned);
}

absl::StatusOr<std::shared_ptr<Storage>> Unpacker::Adopt(const std::string& tenant,
                                                         const Record& record,
                                                         const Record::Storage& stored,
                                                         RecordDescriptors& descriptors) {
  if (stored.size > 0) {
    return Adopt(tenant, {stored.place, record.blocks[stored.block], stored.offset, stored.size},
                 &descriptors[1 + stored.block]);
  }
  ASSIGN_OR_RETURN(const auto pool, PoolAt(stored.place));
  return Storage::Adopt(std::make_shared<Arena>(pool, Account{tenant}), nullptr, 0,
                        /*staging=*/false);
}

absl::StatusOr<std::shared_ptr<Storage>> Unpacker::Adopt(const std::string& tenant,
                                                         const MappedStorage& stored,
                                                         UniqueFd* descriptor) {
  ASSIGN_OR_RETURN(const auto pool, PoolAt(stored.place));
  const auto [block_name, block_size] = stored.block;
  AdoptedBlock& block = blocks_[{tenant, block_name}];
  if (!block.anchor) {
    ASSIGN_OR_RETURN(auto adopted, descriptor != nullptr
                                       ? pool->Adopt(std::move(*descriptor), block_size, tenant)
                                       : pool->AdoptUnreachable(block_size, tenant));
    block.anchor =
        std::make_shared<Arena>(pool, Account{tenant})->Adopt(std::move(adopted), block_name);
  }
  if (block.anchor->block().size() != block_size || block.anchor->arena()->pool() != pool) {
    return Error(Reason::kBadFile, "its record disagrees with another about a block");
  }

  std::shared_ptr<Storage> storage = block.storages[stored.offset].lock();
  if (!storage) {
    storage =
        Storage::Adopt(block.anchor->arena(), block.anchor->AdoptRange(stored.offset, stored.size),
                       stored.size, stored.staging);
    block.storages[stored.offset] = storage;
  }
  return storage;
}

}  // namespace gpumemd::server
