#include "server/peers/bundle_chunks.h"

#include <algorithm>
#include <cstring>

#include "common/status.h"
#include "server/tiers/chunks.h"
#include "server/tiers/cpu_packer.h"
#include "server/tiers/gpu_packer.h"
#include "server/tiers/waker.h"

namespace gpumemd::server {
namespace {

// For each block: 0 for large storage, 1 for small, and 2 for files. How small storages fall into
// blocks differs from one version to the next, so they come later, where that shifts no other
// chunk.
std::vector<int> RanksOfBlocks(const Bundle& bundle) {
  const Footprint& footprint = *bundle.footprint;
  const std::vector<bool> movable = bundle.MovableBuffers(footprint.buffers.size());
  std::vector<int> ranks(footprint.blocks.size(), 2);
  for (std::size_t i = 0; i < movable.size(); ++i) {
    const Footprint::Storage& storage = footprint.storages[footprint.buffers[i].storage];
    if (!movable[i] || storage.size == 0) continue;
    ranks[storage.block] = footprint.blocks[storage.block].size > kBlockBytes ? 0 : 1;
  }
  return ranks;
}

}  // namespace

absl::StatusOr<BundleChunks::Pointer> BundleChunks::OfCurrent(const TierContext& context,
                                                              const BundleTable::Key& key) {
  ASSIGN_OR_RETURN(Resident current, PinCurrent(context.bundles, key));
  return Open(context, std::move(current.bundle), std::move(current.pin));
}

absl::StatusOr<BundleChunks::Pointer> BundleChunks::OfDraft(const TierContext& context,
                                                            const Bundle& bundle) {
  return Open(context, std::make_shared<Bundle>(bundle), bundle.activity->Pin());
}

absl::StatusOr<BundleChunks::Pointer> BundleChunks::Open(const TierContext& context,
                                                         BundleTable::Entry entry,
                                                         Activity::Guard pin) {
  std::unique_ptr<BundleChunks> self(new BundleChunks(context, std::move(entry), std::move(pin)));
  const Bundle& bundle = self->bundle();
  const auto order = [ranks = RanksOfBlocks(bundle)](const Chunk& chunk) {
    return std::tuple(ranks[chunk.block], chunk.block, chunk.offset, chunk.size);
  };
  self->chunks_ = PlanChunks(bundle);
  std::ranges::sort(self->chunks_, {}, std::cref(order));
  if (bundle.resident()) self->blocks_ = bundle.footprint->BlocksOf(bundle.buffers);
  if (bundle.host) {
    for (const HostCopy::Segment& segment : bundle.host->segments) {
      for (const Chunk& chunk : segment.chunks) self->stored_.push_back({chunk, &segment});
    }
  } else if (bundle.tier() == Tier::kDisk) {
    ASSIGN_OR_RETURN(self->file_, DataReader::Open(*context.store, bundle));
    for (const Chunk& chunk : self->file_->chunks()) self->stored_.push_back({chunk});
  }
  const auto place = [&order](const Stored& stored) { return order(stored.chunk); };
  std::ranges::sort(self->stored_, {}, place);
  if (std::ranges::equal(self->stored_, self->chunks_, {}, place, std::cref(order))) return self;
  self->stored_.clear();
  if (bundle.resident()) return self;
  return Error(Reason::kBadFile, "{} has no copy here that can be read by chunks; open it first",
               Quote(bundle.info.name));
}

absl::StatusOr<PlainChunk> BundleChunks::Plain(std::size_t index) const {
  const Chunk& chunk = chunks_[index];
  if (bundle_->resident()) {
    const std::shared_ptr<BlockPool>& pool = blocks_[chunk.block]->arena()->pool();
    if (pool->device().is_cpu()) return PlainChunk{PlainOf(blocks_, chunk), chunk.size};
    return PlainChunk{PlainOf(blocks_, chunk), chunk.size, pool, staging_};
  }
  ASSIGN_OR_RETURN(const PackedChunk packed, Packed(index));
  PlainChunk plain = PlainChunk::Allocate(chunk.size);
  RETURN_IF_ERROR(UnpackTo(plain.address.host(), stored_[index].chunk, packed.bytes.data()));
  return plain;
}

absl::StatusOr<PackedChunk> BundleChunks::Packed(std::size_t index) const {
  if (stored_.empty()) return PackInPlace(chunks_[index]);
  const auto& [chunk, segment] = stored_[index];
  if (segment != nullptr) {
    const std::byte* bytes = segment->storage->allocation()->address().host() + chunk.position;
    return PackedChunk{chunk.codec, {bytes, chunk.packed_size}, segment->storage};
  }
  const auto buffer = std::make_shared<DirectBuffer>();
  ASSIGN_OR_RETURN(const Bytes bytes, file_->Read(chunk, *buffer));
  return PackedChunk{chunk.codec, bytes, buffer};
}

absl::StatusOr<PackedChunk> BundleChunks::PackInPlace(Chunk chunk) const {
  ASSIGN_OR_RETURN(const auto slot, SlotFor(chunk));
  const PlainChunk room =
      slot ? PlainChunk{.address = slot->address, .owner = slot} : PlainChunk::Allocate(chunk.size);
  Packers packers(blocks_, staging_, slot ? kLeastScratchBytes : 0);
  ASSIGN_OR_RETURN(Packer * packer, packers.For(chunk));
  if (slot) RETURN_IF_ERROR(packer->Measure(chunk));
  RETURN_IF_ERROR(packer->Pack(chunk, room.address));
  RETURN_IF_ERROR(packers.Finish());
  return PackedChunk{chunk.codec, {room.address.host(), chunk.packed_size}, room.owner};
}

absl::StatusOr<ChunkHash> BundleChunks::Hash(std::size_t index) const {
  if (const std::optional<ChunkHash> known = content().HashOf(index)) return *known;
  ASSIGN_OR_RETURN(const PlainChunk plain, Plain(index));
  ASSIGN_OR_RETURN(const ChunkHash hash, plain.Hash());
  content().SetHash(index, hash);
  return hash;
}

absl::Status BundleChunks::Unpack(std::size_t index, packing::Codec codec,
                                  std::span<const Bytes> pieces) const {
  Chunk chunk = chunks_[index];
  chunk.codec = codec;
  for (const Bytes piece : pieces) chunk.packed_size += piece.size();
  if (!chunk.Fits(*bundle_->footprint, chunk.packed_size)) {
    return Error(Reason::kBadFile, "a packed chunk is malformed");
  }
  ASSIGN_OR_RETURN(const auto slot, SlotFor(chunk));
  const PlainChunk room =
      slot ? PlainChunk{slot->address} : PlainChunk::Allocate(chunk.packed_size);
  std::byte* end = room.address.host();
  for (const Bytes piece : pieces) {
    if (!piece.empty()) std::memcpy(end, piece.data(), piece.size());
    end += piece.size();
  }
  Packers packers(blocks_, staging_, slot ? kLeastScratchBytes : 0);
  RETURN_IF_ERROR(packers.Unpack({&chunk, 1}, room.address));
  return packers.Finish();
}

absl::StatusOr<std::shared_ptr<StagingPool::Slot>> BundleChunks::SlotFor(const Chunk& chunk) const {
  if (!blocks_[chunk.block]->arena()->pool()->device().has_packing_kernels()) return nullptr;
  return staging_->Lend(Uninterrupted);
}

}  // namespace gpumemd::server
