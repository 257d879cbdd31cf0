// The kernels that hash a chunk, and that make and apply its patch. One thread has a leaf or a
// tile.

#pragma once

#include "server/device/cuda/kernels/arguments.h"
#include "server/device/packing.h"
#include "server/device/patch.h"

namespace gpumemd::kernels {

// XXH64 with the seed 0, for whole stripes of 32 bytes.
class Xxh64 {
 public:
  GPUMEMD_KERNEL_CODE void AddStripe(const Chunk& first, const Chunk& second) {
    lanes_[0] = Round(lanes_[0], Half(first, 0));
    lanes_[1] = Round(lanes_[1], Half(first, 1));
    lanes_[2] = Round(lanes_[2], Half(second, 0));
    lanes_[3] = Round(lanes_[3], Half(second, 1));
  }

  GPUMEMD_KERNEL_CODE std::uint64_t Finish(std::uint32_t bytes) const {
    std::uint64_t hash =
        Rotate(lanes_[0], 1) + Rotate(lanes_[1], 7) + Rotate(lanes_[2], 12) + Rotate(lanes_[3], 18);
    GPUMEMD_UNROLL
    for (const std::uint64_t lane : lanes_) hash = ((hash ^ Round(0, lane)) * kPrime1) + kPrime4;
    hash += bytes;
    hash = (hash ^ (hash >> 33)) * kPrime2;
    hash = (hash ^ (hash >> 29)) * kPrime3;
    return hash ^ (hash >> 32);
  }

 private:
  static constexpr std::uint64_t kPrime1 = 0x9E3779B185EBCA87;
  static constexpr std::uint64_t kPrime2 = 0xC2B2AE3D27D4EB4F;
  static constexpr std::uint64_t kPrime3 = 0x165667B19E3779F9;
  static constexpr std::uint64_t kPrime4 = 0x85EBCA77C2B2AE63;

  static GPUMEMD_KERNEL_CODE std::uint64_t Half(const Chunk& chunk, std::uint32_t which) {
    return chunk.parts[2 * which] | (std::uint64_t{chunk.parts[(2 * which) + 1]} << 32);
  }
  static GPUMEMD_KERNEL_CODE std::uint64_t Rotate(std::uint64_t word, int bits) {
    return (word << bits) | (word >> (64 - bits));
  }
  static GPUMEMD_KERNEL_CODE std::uint64_t Round(std::uint64_t lane, std::uint64_t input) {
    return Rotate(lane + (input * kPrime2), 31) * kPrime1;
  }

  std::uint64_t lanes_[4] = {kPrime1 + kPrime2, kPrime2, 0, 0 - kPrime1};
};

// A thread loads this many chunks before it uses one, so that their latencies overlap.
inline constexpr std::uint32_t kChunksAhead = 8;

template <typename Block>
GPUMEMD_KERNEL_CODE void LoadAhead(Block& block, std::uint64_t address,
                                   Chunk (&chunks)[kChunksAhead]) {
  GPUMEMD_UNROLL
  for (std::uint32_t i = 0; i < kChunksAhead; ++i) {
    chunks[i] = block.template Load<Chunk>(address + (i * kChunkBytes));
  }
}

template <typename Block>
GPUMEMD_KERNEL_CODE void HashLeaves(const packing::KernelCall& call, Block& block) {
  block.EachThread([&](std::uint32_t thread) {
    const std::uint32_t leaf = (block.index() * kThreads) + thread;
    if (leaf >= call.size / patch::kLeafBytes) return;
    Xxh64 hash;
    GPUMEMD_NO_UNROLL
    for (std::uint32_t offset = 0; offset < patch::kLeafBytes;
         offset += kChunksAhead * kChunkBytes) {
      Chunk chunks[kChunksAhead];
      LoadAhead(block, call.plain + (leaf * patch::kLeafBytes) + offset, chunks);
      GPUMEMD_UNROLL
      for (std::uint32_t i = 0; i < kChunksAhead; i += 2) hash.AddStripe(chunks[i], chunks[i + 1]);
    }
    block.Store(call.packed + (8 * leaf), hash.Finish(patch::kLeafBytes));
  });
}

// One thread's view of a tile and its part of the patch.
template <typename Block>
class PatchedTile {
 public:
  GPUMEMD_KERNEL_CODE PatchedTile(const packing::KernelCall& call, Block& block, std::uint32_t tile)
      : call_(call), block_(block), tile_(tile), plain_(call.plain + (tile * patch::kTileBytes)) {}

  GPUMEMD_KERNEL_CODE void CountChanges() {
    std::uint32_t count = 0;
    EachChange([&count](std::uint32_t) { ++count; });
    block_.Store(call_.packed + (4 * tile_), count);
  }

  GPUMEMD_KERNEL_CODE void Write() {
    std::uint64_t body = BodyOf(tile_);
    const std::uint64_t end = BodyOf(tile_ + 1);
    if (end - body == patch::kTileBytes) return CopyTile(body, plain_);
    if (end == body) return;
    EachChange([&](std::uint32_t entry) {
      // A process that has it mapped could have written to it since the count.
      if (body < end) block_.Store(body, entry);
      body += patch::kEntryBytes;
    });
  }

  GPUMEMD_KERNEL_CODE void Apply() {
    std::uint64_t body = BodyOf(tile_);
    const std::uint64_t end = BodyOf(tile_ + 1);
    if (end - body == patch::kTileBytes) return CopyTile(plain_, body);
    GPUMEMD_NO_UNROLL
    for (; body < end; body += patch::kEntryBytes) {
      const auto entry = block_.template Load<std::uint32_t>(body);
      block_.Store(plain_ + (2 * ((entry >> patch::kValueBits) % patch::kTileWords)),
                   static_cast<std::uint16_t>(entry));
    }
  }

 private:
  GPUMEMD_KERNEL_CODE std::uint64_t BodyOf(std::uint32_t tile) const {
    const std::uint64_t bodies = call_.packed + (4 * (call_.size / patch::kTileBytes));
    return bodies +
           (tile == 0 ? 0 : block_.template Load<std::uint32_t>(call_.packed + (4 * (tile - 1))));
  }

  // Gives `visit` the entry of each word that has changed.
  template <typename Visit>
  GPUMEMD_KERNEL_CODE void EachChange(Visit visit) const {
    GPUMEMD_NO_UNROLL
    for (std::uint32_t offset = 0; offset < patch::kTileBytes;
         offset += kChunksAhead * kChunkBytes) {
      Chunk now[kChunksAhead];
      Chunk before[kChunksAhead];
      LoadAhead(block_, plain_ + offset, now);
      LoadAhead(block_, call_.earlier + (tile_ * patch::kTileBytes) + offset, before);
      GPUMEMD_UNROLL
      for (std::uint32_t i = 0; i < kChunksAhead * 4; ++i) {
        const std::uint32_t pair = now[i / 4].parts[i % 4];
        const std::uint32_t changed = pair ^ before[i / 4].parts[i % 4];
        const std::uint32_t index = (offset / 2) + (2 * i);
        if ((changed & 0xFFFF) != 0) visit((index << patch::kValueBits) | (pair & 0xFFFF));
        if ((changed >> 16) != 0) visit(((index + 1) << patch::kValueBits) | (pair >> 16));
      }
    }
  }

  // A body is aligned only to its entries.
  GPUMEMD_KERNEL_CODE void CopyTile(std::uint64_t to, std::uint64_t from) const {
    GPUMEMD_NO_UNROLL
    for (std::uint32_t offset = 0; offset < patch::kTileBytes; offset += 4) {
      block_.Store(to + offset, block_.template Load<std::uint32_t>(from + offset));
    }
  }

  const packing::KernelCall& call_;
  Block& block_;
  const std::uint32_t tile_;
  const std::uint64_t plain_;
};

template <typename Block>
GPUMEMD_KERNEL_CODE void Patch(const packing::KernelCall& call, Block& block) {
  using packing::Step;
  block.EachThread([&](std::uint32_t thread) {
    const std::uint32_t index = (block.index() * kThreads) + thread;
    if (index >= call.size / patch::kTileBytes) return;
    PatchedTile<Block> tile(call, block, index);
    if (call.step == Step::kCountChanges) tile.CountChanges();
    if (call.step == Step::kWritePatch) tile.Write();
    if (call.step == Step::kApplyPatch) tile.Apply();
  });
}

}  // namespace gpumemd::kernels
