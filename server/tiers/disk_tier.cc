#include "server/tiers/disk_tier.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstring>

#include "common/base/host.h"
#include "common/status.h"
#include "server/persistence/checksum.h"
#include "server/persistence/file_io.h"
#include "server/persistence/record.h"
#include "server/tiers/chunks.h"

namespace gpumemd::server {
namespace {

// Some threads wait for the disk while the others pack.
int DiskThreads() { return static_cast<int>(std::clamp(AvailableCpus(), 4U, 12U)); }

// Appends to a new data file, within the tenant's share of the folder. Thread-safe.
class DataWriter {
 public:
  DataWriter(BundleStore& store, const std::string& tenant, DiskCopy& copy, UniqueFd file)
      : accounts_(store.accounts()),
        tenant_(tenant),
        copy_(copy),
        path_(store.folder().PathOf(copy.file)),
        file_(std::move(file)) {}

  // Pads the first `size` bytes of `buffer`, and returns their position.
  absl::StatusOr<std::uint64_t> Append(MutableBytes buffer, std::uint64_t size) {
    buffer = buffer.first(RoundUp(size, StateFolder::kDirectBytes));
    std::ranges::fill(buffer.subspan(size), std::byte{0});
    RETURN_IF_ERROR(accounts_.Reserve(tenant_, buffer.size()));
    const std::uint64_t position = std::atomic_ref(copy_.size).fetch_add(buffer.size());
    RETURN_IF_ERROR(WriteAt(file_, position, buffer, path_));
    return position;
  }

  absl::Status Finish(const DataIndex& index) {
    const std::string encoded = index.Encode(copy_.checksum);
    DirectBuffer buffer;
    const MutableBytes bytes = buffer.Get(encoded.size());
    std::ranges::copy(AsBytes(encoded), bytes.begin());
    RETURN_IF_ERROR(Append(bytes, bytes.size()));
    return ::fsync(file_.get()) == 0 ? OkStatus() : SystemError("cannot write " + path_);
  }

 private:
  DiskAccounts& accounts_;
  const std::string& tenant_;
  DiskCopy& copy_;
  const std::string path_;
  const UniqueFd file_;
};

// Refuses at once what cannot fit, however well it packs.
absl::Status ExpectDiskRoom(DiskAccounts& accounts, const std::string& tenant,
                            const std::vector<Chunk>& chunks) {
  std::uint64_t least = 0;
  for (const Chunk& chunk : chunks) {
    least += chunk.codec == packing::Codec::kRaw ? chunk.size : chunk.size / 16 * 11;
  }
  return accounts.ExpectRoom(tenant, least);
}

// Checks each chunk's checksum, and unpacks it unless there are no `blocks`.
absl::Status ReadChunks(const DataReader& file, const DiskCopy& copy, const Blocks& blocks,
                        StagingPool* staging, Interrupt interrupt) {
  const std::int64_t changed = file.ChangeTime();
  const PackingTeam team{DiskThreads(), blocks, staging};
  std::vector<DirectBuffer> buffers(team.threads);
  const auto read = [&](int thread, Packers& packers, std::uint64_t number) -> absl::Status {
    Chunk chunk = file.chunks()[number];
    ASSIGN_OR_RETURN(const MutableBytes bytes, file.Read(chunk, buffers[thread]));
    BorrowedBlock packed(bytes);
    chunk.position = 0;
    return blocks.empty() ? absl::OkStatus() : packers.Unpack({&chunk, 1}, {&packed});
  };
  RETURN_IF_ERROR(team.Run(file.chunks().size(), read, interrupt));
  copy.verified = changed;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<DataReader> DataReader::Open(const BundleStore& store, const Bundle& bundle) {
  const DiskCopy& copy = *bundle.disk;
  DataReader reader;
  ASSIGN_OR_RETURN(reader.file_, store.folder().OpenDirect(copy.file));
  reader.path_ = store.folder().PathOf(copy.file);
  std::uint64_t size = 0;
  std::uint64_t checksum = 0;
  ASSIGN_OR_RETURN(DataIndex index, DataIndex::Read(reader.file_, reader.path_, size, checksum));
  const auto fits = [&](const Chunk& chunk) {
    return chunk.Fits(*bundle.footprint, size) && chunk.position % StateFolder::kDirectBytes == 0;
  };
  if (size != copy.size || checksum != copy.checksum || !std::ranges::all_of(index.chunks, fits)) {
    return Error(Reason::kBadFile, "{} is not the file that was written", reader.path_);
  }
  reader.chunks_ = std::move(index.chunks);
  return reader;
}

absl::StatusOr<MutableBytes> DataReader::Read(const Chunk& chunk, DirectBuffer& buffer) const {
  const MutableBytes bytes = buffer.Get(chunk.packed_size);
  RETURN_IF_ERROR(ReadAt(file_, chunk.position, bytes, path_));
  const MutableBytes packed = bytes.first(chunk.packed_size);
  if (Checksum(packed) == chunk.checksum) return packed;
  return Error(Reason::kBadFile, "{} is damaged in the {} bytes at {}", path_, chunk.packed_size,
               chunk.position);
}

std::int64_t DataReader::ChangeTime() const {
  struct stat status{};
  if (::fstat(file_.get(), &status) != 0) return 0;
  return (status.st_ctim.tv_sec * 1'000'000'000) + status.st_ctim.tv_nsec;
}

absl::StatusOr<std::shared_ptr<const DiskCopy>> WriteDiskCopy(BundleStore& store,
                                                              const BundleTable::Key& key,
                                                              const Bundle& bundle,
                                                              StagingPool* staging,
                                                              Interrupt interrupt) {
  DataIndex index{.key = key};
  if (bundle.info.version != kAbsent) index.record = Record::Of(bundle).Encode();
  std::vector<const std::byte*> packed;
  Blocks blocks;
  if (bundle.host) {
    for (const auto& [storage, chunks] : bundle.host->segments) {
      index.chunks.insert(index.chunks.end(), chunks.begin(), chunks.end());
      for (const Chunk& chunk : chunks)
        packed.push_back(storage->allocation()->address().host() + chunk.position);
    }
  } else {
    index.chunks = PlanChunks(bundle);
    blocks = bundle.footprint->BlocksOf(bundle.buffers);
  }
  RETURN_IF_ERROR(ExpectDiskRoom(store.accounts(), key.tenant, index.chunks));

  std::shared_ptr<DiskCopy> copy = store.NewCopy(key);
  ASSIGN_OR_RETURN(UniqueFd file, store.folder().CreateDirect(copy->file));
  DataWriter writer(store, key.tenant, *copy, std::move(file));
  const PackingTeam team{DiskThreads(), blocks, staging};
  std::vector<DirectBuffer> buffers(team.threads);
  const auto write = [&](int thread, Packers& packers, std::uint64_t number) -> absl::Status {
    Chunk& chunk = index.chunks[number];
    const MutableBytes buffer = buffers[thread].Get(chunk.size);
    if (bundle.host) {
      std::memcpy(buffer.data(), packed[number], chunk.packed_size);
    } else {
      ASSIGN_OR_RETURN(Packer * packer, packers.For(chunk));
      BorrowedBlock room(buffer);
      RETURN_IF_ERROR(packer->Pack(chunk, {&room}));
    }
    chunk.checksum = Checksum(buffer.first(chunk.packed_size));
    ASSIGN_OR_RETURN(chunk.position, writer.Append(buffer, chunk.packed_size));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(team.Run(index.chunks.size(), write, interrupt));
  RETURN_IF_ERROR(writer.Finish(index));
  // Its name must be on the disk before a record that refers to it.
  RETURN_IF_ERROR(store.folder().Sync());
  return copy;
}

absl::Status ReadDiskCopy(const BundleStore& store, const Bundle& bundle, const Blocks& blocks,
                          StagingPool* staging, Interrupt interrupt) {
  ASSIGN_OR_RETURN(const DataReader file, DataReader::Open(store, bundle));
  RETURN_IF_ERROR(ReadChunks(file, *bundle.disk, blocks, staging, interrupt));
  return ZeroAround(file.chunks(), blocks);
}

absl::Status VerifyDiskCopy(const BundleStore& store, const Bundle& bundle, Interrupt interrupt) {
  ASSIGN_OR_RETURN(const DataReader file, DataReader::Open(store, bundle));
  if (const std::int64_t changed = file.ChangeTime();
      changed != 0 && changed == bundle.disk->verified) {
    return absl::OkStatus();
  }
  return ReadChunks(file, *bundle.disk, {}, nullptr, interrupt);
}

}  // namespace gpumemd::server
