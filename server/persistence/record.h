// All that is known of a bundle but its bytes, as the keeper and the state folder hold it.
// docs/formats.md has the format, which every later release must go on reading.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/catalogue/bundle.h"
#include "server/memory/pools.h"

namespace gpumemd::server {

struct Record {
  struct PoolId {
    static void Fields(auto& io, auto& id) { io(id.device_uuid, id.pinned); }
    static PoolId Of(const BlockPool& pool);
    absl::StatusOr<std::shared_ptr<BlockPool>> FindIn(const Pools& pools) const;
    // Fails unless the pool's driver is the one that exported memory from this place.
    absl::Status ExpectImportable(const BlockPool& pool) const;

    // A Vulkan device's is followed by its driver's UUID and its memory type, each after a space.
    std::string device_uuid;
    bool pinned = false;
  };

  struct Block {
    static void Fields(auto& io, auto& block) { io(block.name, block.size); }

    // The same in all records that share the block. Zero unless the bundle is resident.
    std::uint64_t name = 0;
    std::uint64_t size = 0;
  };

  // Two with one block and offset are one storage, whatever records they are in.
  struct Storage {
    static void Fields(auto& io, auto& s) { io(s.place, s.block, s.offset, s.size); }

    PoolId place;
    std::uint64_t block = 0;  // Meaningless if the size is 0.
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };

  struct Buffer {
    static void Fields(auto& io, auto& b) { io(b.storage, b.offset, b.size, b.home); }

    std::uint64_t storage = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
    PoolId home;
  };

  // A segment of the bundle's copy in host memory.
  struct Segment {
    static void Fields(auto& io, auto& s) { io(s.place, s.block, s.size, s.chunks); }

    PoolId place;
    Block block;
    std::uint64_t size = 0;
    std::vector<Chunk> chunks;
  };

  // The bundle without its memory: neither resident nor with segments.
  static Record Of(const Bundle& bundle);
  // The bundle that this records, without memory. What was on a device that `pools` lacks goes to
  // the first device of its kind.
  absl::StatusOr<Bundle> ToBundle(const std::string& name, const Pools& pools) const;

  std::string Encode() const;
  // In the result, every index is valid and every range lies inside what it refers to. The chunks
  // are left to Chunk::Fits.
  static absl::StatusOr<Record> Decode(std::string_view bytes);

  std::uint64_t version = 0;
  std::uint64_t published_unix_us = 0;
  std::string source_path;
  std::string fingerprint;
  std::vector<Block> blocks;
  std::vector<Storage> storages;
  std::vector<Buffer> buffers;
  std::shared_ptr<const Manifest> manifest;
  // Since format 3.
  bool locked = false;
  bool transient = false;
  bool resident = true;
  std::vector<Segment> segments;
  // Since format 4.
  bool follows = false;
  std::vector<std::string> added_keys = {};
};

}  // namespace gpumemd::server
