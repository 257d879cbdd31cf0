// The packed copies of a bundle, in the tiers below its device.

#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "server/catalogue/footprint.h"
#include "server/device/packing.h"

namespace gpumemd::server {

// A range of one of a footprint's blocks, and where it is in a copy.
struct Chunk {
  static void Fields(auto& io, auto& chunk) {
    io(chunk.block, chunk.offset, chunk.size, chunk.codec, chunk.position, chunk.packed_size,
       chunk.checksum);
  }

  // Whether it lies in one of the blocks, and packed in the first `copy_bytes` of its copy.
  bool Fits(const Footprint& footprint, std::uint64_t copy_bytes) const;

  // The kernels need `offset` and `position` to be multiples of this.
  static constexpr std::uint64_t kAlignment = Arena::kAlignment;

  std::uint64_t block = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  packing::Codec codec = packing::Codec::kRaw;
  std::uint64_t position = 0;
  std::uint64_t packed_size = 0;
  std::uint64_t checksum = 0;  // Of the packed bytes. Only on disk.
};

// In pinned memory. It is in many segments, as threads can allocate those side by side.
struct HostCopy {
  struct Segment {
    std::shared_ptr<Storage> storage;  // It starts a block of its own.
    std::vector<Chunk> chunks;         // In the order of their positions.
  };

  std::uint64_t BytesIn(const BlockPool& pool) const;
  std::uint64_t size() const;

  std::vector<Segment> segments;
};

// A data file in the state folder. It is deleted when neither a bundle nor a record refers to it.
struct DiskCopy {
  std::string file;
  std::uint64_t size = 0;
  std::uint64_t checksum = 0;  // Of its index, which has those of its chunks.
  // The time of its last change, in nanoseconds, when it was last read whole and found right.
  mutable std::atomic<std::int64_t> verified = 0;
};

}  // namespace gpumemd::server
