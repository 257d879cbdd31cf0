#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "server/peers/plain_chunk.h"
#include "server/tiers/context.h"
#include "server/tiers/disk_tier.h"

namespace gpumemd::server {

struct PackedChunk {
  packing::Codec codec = packing::Codec::kRaw;
  Bytes bytes;
  std::shared_ptr<const void> owner;  // Keeps them alive, even while waiting for the network.
};

// One version of a bundle as a list of chunks, from whichever tier has them. It wakes nothing, and
// keeps the bundle from going lower. Thread-safe.
class BundleChunks {
 public:
  using Pointer = std::shared_ptr<const BundleChunks>;

  // `context` must outlive the results. Both fail with kBadFile if only its source has the bytes.
  static absl::StatusOr<Pointer> OfCurrent(const TierContext& context, const BundleTable::Key& key);
  // For a bundle that is resident, and not in the table yet.
  static absl::StatusOr<Pointer> OfDraft(const TierContext& context, const Bundle& bundle);

  const Bundle& bundle() const { return *bundle_; }
  Content& content() const { return *bundle_->content; }
  const std::vector<Chunk>& chunks() const { return chunks_; }
  const Blocks& blocks() const { return blocks_; }
  // Whether this bundle also has the chunk `index` of `other`, with the same size.
  bool HasLike(const BundleChunks& other, std::size_t index) const {
    return index < chunks_.size() && chunks_[index].size == other.chunks_[index].size;
  }

  // In place if the bundle is resident, and otherwise unpacked on the heap.
  absl::StatusOr<PlainChunk> Plain(std::size_t index) const;
  absl::StatusOr<PackedChunk> Packed(std::size_t index) const;
  // A chunk's hash is computed once for each version.
  absl::StatusOr<ChunkHash> Hash(std::size_t index) const;

  // Writes a chunk of a draft from its packed bytes, as they arrived. kBadFile if they are
  // malformed.
  absl::Status Unpack(std::size_t index, packing::Codec codec, std::span<const Bytes> pieces) const;

 private:
  // A chunk of a copy in a lower tier. It has a segment unless it is on disk.
  struct Stored {
    Chunk chunk;
    const HostCopy::Segment* segment = nullptr;
  };

  BundleChunks(const TierContext& context, BundleTable::Entry bundle, Activity::Guard pin)
      : staging_(context.staging), bundle_(std::move(bundle)), pin_(std::move(pin)) {}

  static absl::StatusOr<Pointer> Open(const TierContext& context, BundleTable::Entry bundle,
                                      Activity::Guard pin);
  absl::StatusOr<PackedChunk> PackInPlace(Chunk chunk) const;
  // Pinned memory for a GPU's chunk if some is to spare, and else null.
  absl::StatusOr<std::shared_ptr<StagingPool::Slot>> SlotFor(const Chunk& chunk) const;

  StagingPool* const staging_;
  const BundleTable::Entry bundle_;
  const Activity::Guard pin_;
  std::vector<Chunk> chunks_;
  Blocks blocks_;  // Empty unless it is resident.
  // One for each of chunks_; empty if they are to be packed as they are read.
  std::vector<Stored> stored_;
  std::optional<DataReader> file_;
};

}  // namespace gpumemd::server
