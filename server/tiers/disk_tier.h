// Writing a bundle's data file, and reading it. The CPU packs and unpacks: it outruns a disk, and
// needs none of a GPU's memory.

#pragma once

#include "server/persistence/bundle_store.h"
#include "server/tiers/packer.h"

namespace gpumemd::server {

// Takes the chunks of the bundle's host copy if it has one, and else packs its buffers. The result
// has been synced. After an error no file is left.
absl::StatusOr<std::shared_ptr<const DiskCopy>> WriteDiskCopy(BundleStore& store,
                                                              const BundleTable::Key& key,
                                                              const Bundle& bundle,
                                                              StagingPool* staging,
                                                              Interrupt interrupt);

// These fail with kBadFile if the file is not as it was written.

// A bundle's open data file. Thread-safe.
class DataReader {
 public:
  static absl::StatusOr<DataReader> Open(const BundleStore& store, const Bundle& bundle);

  const std::vector<Chunk>& chunks() const { return chunks_; }
  // Reads one chunk's packed bytes into `buffer`.
  absl::StatusOr<MutableBytes> Read(const Chunk& chunk, DirectBuffer& buffer) const;
  // When it was last changed, in nanoseconds, or zero.
  std::int64_t ChangeTime() const;

 private:
  UniqueFd file_;
  std::string path_;
  std::vector<Chunk> chunks_;
};

absl::Status ReadDiskCopy(const BundleStore& store, const Bundle& bundle, const Blocks& blocks,
                          StagingPool* staging, Interrupt interrupt);
// Checks the file's checksums, unless that has been done since it last changed.
absl::Status VerifyDiskCopy(const BundleStore& store, const Bundle& bundle, Interrupt interrupt);

}  // namespace gpumemd::server
