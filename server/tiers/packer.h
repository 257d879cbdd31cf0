#pragma once

#include <memory>
#include <span>
#include <vector>

#include "server/catalogue/copies.h"
#include "server/memory/staging_pool.h"

namespace gpumemd::server {

// An allocation in each of a footprint's blocks.
using Blocks = std::vector<std::shared_ptr<Allocation>>;

// Moves chunks between one device's blocks and their packed form in host memory. Not thread-safe.
class Packer {
 public:
  virtual ~Packer() = default;

  // Sets the chunk's packed size, and its codec to kRaw if that is no larger.
  virtual absl::Status Measure(Chunk& chunk) = 0;

  // The device may be at work on these two until Finish, even after an error. A GPU's kernels need
  // a chunk that has been measured, and all arguments until then.

  // As Measure, and writes that many bytes. Then checks that they unpack to what the device has.
  virtual absl::Status Pack(Chunk& chunk, BlockAddress packed) = 0;
  // The chunks are at their positions after `copy`, in order.
  virtual absl::Status Unpack(std::span<const Chunk> chunks, BlockAddress copy) = 0;
  virtual absl::Status Finish() = 0;
};

// One thread's packers, for all of a bundle's devices.
class Packers {
 public:
  // A GPU packs by its kernels if it has them, and `scratch_bytes`, not zero, to spare. The
  // packed side must then be pinned. Otherwise the CPU does. The references must outlive this.
  Packers(const Blocks& blocks, StagingPool* staging, std::uint64_t scratch_bytes)
      : blocks_(blocks), staging_(staging), scratch_bytes_(scratch_bytes) {}

  absl::StatusOr<Packer*> For(const Chunk& chunk);
  // These two call the methods of the same names of each device's Packer.
  absl::Status Unpack(std::span<const Chunk> chunks, BlockAddress copy);
  absl::Status Finish();

 private:
  const Blocks& blocks_;
  StagingPool* staging_;
  std::uint64_t scratch_bytes_;
  std::vector<std::pair<const BlockPool*, std::unique_ptr<Packer>>> packers_;
};

inline BlockAddress PlainOf(const Blocks& blocks, const Chunk& chunk) {
  return {&blocks[chunk.block]->block(), chunk.offset};
}

// Calls `step` for each index below `count`, on threads that each have their own packers, and then
// finishes those.
struct PackingTeam {
  absl::Status Run(std::uint64_t count,
                   absl::FunctionRef<absl::Status(int thread, Packers&, std::uint64_t index)> step,
                   Interrupt interrupt) const;

  int threads;
  const Blocks& blocks;
  StagingPool* staging;
  std::uint64_t scratch_bytes = 0;
};

// Zeroes all of the blocks that none of a copy's chunks fills, as a mapping shows whole blocks.
absl::Status ZeroAround(std::vector<Chunk> chunks, const Blocks& blocks);

// For implementations: notes what measuring has found.
absl::Status SetPackedSize(Chunk& chunk, std::uint64_t size);
absl::Status PackingMismatch();

}  // namespace gpumemd::server
