#include "server/persistence/record_descriptors.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "common/status.h"
#include "server/persistence/file_io.h"

namespace gpumemd::server {
namespace {

absl::StatusOr<UniqueFd> WriteFile(std::string_view bytes) {
  UniqueFd file(::memfd_create("gpumemd-record", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file) return SystemError("cannot write the bundle's record");
  RETURN_IF_ERROR(WriteAt(file, 0, AsBytes(bytes), "the bundle's record"));
  constexpr int kSeals = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
  if (::fcntl(file.get(), F_ADD_SEALS, kSeals) == 0) return file;
  return SystemError("cannot seal the bundle's record");
}

// Adds the descriptor of an allocation's block. It has been marked as kept.
absl::StatusOr<Record::Block> AddBlock(const Allocation& allocation,
                                       RecordDescriptors& descriptors) {
  ASSIGN_OR_RETURN(descriptors.emplace_back(), allocation.block().Export(/*writable=*/true));
  return Record::Block{allocation.block_name(), allocation.block().size()};
}

}  // namespace

absl::StatusOr<RecordDescriptors> Pack(const Bundle& bundle) {
  if (!bundle.resident() && !bundle.host) return RecordDescriptors();
  Record record = Record::Of(bundle);
  RecordDescriptors descriptors(1);
  record.resident = bundle.resident();
  if (record.resident) {
    for (const Storage* storage : bundle.storages) {
      if (storage->allocation()) storage->allocation()->MarkKept();
    }
    const auto blocks = bundle.footprint->BlocksOf(bundle.buffers);
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      ASSIGN_OR_RETURN(record.blocks[i], AddBlock(*blocks[i], descriptors));
    }
  }
  if (bundle.host) {
    for (const auto& [storage, chunks] : bundle.host->segments) {
      storage->allocation()->MarkKept();
      ASSIGN_OR_RETURN(const Record::Block block, AddBlock(*storage->allocation(), descriptors));
      record.segments.push_back(
          {Record::PoolId::Of(*storage->pool()), block, storage->size(), chunks});
    }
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
  ASSIGN_OR_RETURN(const std::string bytes, ReadWhole(descriptors.front(), "its record"));
  ASSIGN_OR_RETURN(const Record record, Record::Decode(bytes));
  const std::size_t blocks = (record.resident ? record.blocks.size() : 0) + record.segments.size();
  if (descriptors.size() - 1 != blocks) {
    return Error(Reason::kBadFile, "its record lists {} blocks, and the keeper has {}", blocks,
                 descriptors.size() - 1);
  }
  ASSIGN_OR_RETURN(Bundle bundle, record.ToBundle(name, pools_));
  if (record.resident) RETURN_IF_ERROR(AdoptBuffers(tenant, record, descriptors, bundle));
  if (!record.segments.empty()) RETURN_IF_ERROR(AdoptSegments(tenant, record, descriptors, bundle));
  std::move(give_back).Cancel();
  return bundle;
}

absl::Status Unpacker::AdoptBuffers(const std::string& tenant, const Record& record,
                                    RecordDescriptors& descriptors, Bundle& bundle) {
  std::vector<View> storages;
  for (const Record::Storage& stored : record.storages) {
    ASSIGN_OR_RETURN(auto storage, AdoptStorage(tenant, record, stored, descriptors));
    storages.emplace_back(std::move(storage));
  }
  std::vector<View> buffers;
  for (const Record::Buffer& stored : record.buffers) {
    ASSIGN_OR_RETURN(View buffer,
                     storages[stored.storage].Slice(stored.offset, stored.size, "a buffer"));
    buffers.push_back(std::move(buffer));
  }
  bundle.SetBuffers(buffers);
  return absl::OkStatus();
}

absl::Status Unpacker::AdoptSegments(const std::string& tenant, const Record& record,
                                     RecordDescriptors& descriptors, Bundle& bundle) {
  HostCopy copy;
  UniqueFd* descriptor = &descriptors[descriptors.size() - record.segments.size()];
  for (const Record::Segment& segment : record.segments) {
    const auto fits = [&](const Chunk& chunk) {
      return chunk.Fits(*bundle.footprint, segment.size);
    };
    if (segment.size == 0 || !std::ranges::all_of(segment.chunks, fits)) {
      return Error(Reason::kBadFile, "its record is damaged: a chunk is out of bounds");
    }
    ASSIGN_OR_RETURN(auto storage,
                     Adopt(tenant, {segment.place, segment.block, 0, segment.size}, descriptor++));
    copy.segments.push_back({std::move(storage), segment.chunks});
  }
  bundle.host = std::make_shared<HostCopy>(std::move(copy));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Storage>> Unpacker::AdoptStorage(const std::string& tenant,
                                                                const Record& record,
                                                                const Record::Storage& stored,
                                                                RecordDescriptors& descriptors) {
  if (stored.size > 0) {
    return Adopt(tenant, {stored.place, record.blocks[stored.block], stored.offset, stored.size},
                 &descriptors[1 + stored.block]);
  }
  ASSIGN_OR_RETURN(const auto pool, stored.place.FindIn(pools_));
  return Storage::Adopt(std::make_shared<Arena>(pool, Account{tenant}), nullptr, 0,
                        /*staging=*/false);
}

absl::StatusOr<std::shared_ptr<Storage>> Unpacker::Adopt(const std::string& tenant,
                                                         const MappedStorage& stored,
                                                         UniqueFd* descriptor) {
  ASSIGN_OR_RETURN(const auto pool, stored.place.FindIn(pools_));
  if (descriptor != nullptr) RETURN_IF_ERROR(stored.place.ExpectImportable(*pool));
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
