// Hashing, copying and patching chunks where they are: on a GPU by its kernels, so that only hashes
// and patches cross the bus. The CPU stands in for a GPU that has no kernels or no room for them.

#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/catalogue/content.h"
#include "server/memory/block_pool.h"
#include "server/memory/staging_pool.h"

namespace gpumemd::server {

// A chunk that is not packed. Each method returns when the device has finished.
struct PlainChunk {
  // On the heap, and not initialized.
  static PlainChunk Allocate(std::uint64_t size);

  absl::StatusOr<ChunkHash> Hash() const;
  // `other` is of the same size, as is `earlier` below.
  absl::Status CopyFrom(const PlainChunk& other) const;
  // Nothing if it would have more than `limit` bytes.
  absl::StatusOr<std::optional<std::string>> PatchFrom(const PlainChunk& earlier,
                                                       std::size_t limit) const;
  // The patch is well-formed.
  absl::Status Apply(Bytes patch) const;

  // Only for host memory.
  MutableBytes bytes() const { return {address.host(), size}; }

  BlockAddress address;
  std::uint64_t size = 0;
  // Both are null for host memory.
  std::shared_ptr<BlockPool> gpu = nullptr;
  StagingPool* staging = nullptr;
  std::shared_ptr<const void> owner = nullptr;  // Of the memory, if it needs one.
};

}  // namespace gpumemd::server
