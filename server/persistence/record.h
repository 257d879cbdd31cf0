// A bundle as the keeper holds it: a sealed memfd with these bytes, then one descriptor for each
// block. docs/keeper.md has the format, which every later release must go on reading.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/catalogue/bundle.h"

namespace gpumemd::server {

struct Record {
  struct PoolId {
    std::string device_uuid;
    bool pinned = false;
  };

  struct Block {
    // The same in all records that share the block.
    std::uint64_t name = 0;
    std::uint64_t size = 0;
  };

  // Two with one block and offset are one storage, whatever records they are in.
  struct Storage {
    PoolId place;
    std::uint64_t block = 0;  // Meaningless if the size is 0.
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };

  struct Buffer {
    std::uint64_t storage = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
    PoolId home;
  };

  std::string Encode() const;
  // In the result, every index is valid and every range lies inside what it refers to.
  static absl::StatusOr<Record> Decode(std::string_view bytes);

  std::uint64_t version = 0;
  std::uint64_t published_unix_us = 0;
  std::string source_path;
  std::string fingerprint;
  std::vector<Block> blocks;
  std::vector<Storage> storages;
  std::vector<Buffer> buffers;
  std::shared_ptr<const Manifest> manifest;
};

}  // namespace gpumemd::server
