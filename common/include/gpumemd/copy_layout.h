// What a copy plan copies between. proto/gpumemd/v1/plan.proto documents each field.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace gpumemd {

// One dimension of a tensor. Strides count elements. With a block size, index i is in block
// b = i / block_size, which lives on shard b % shard_count at
// (b / shard_count) * block_stride + (i % block_size) * stride.
struct Mode {
  std::int64_t extent = 0;
  std::int64_t stride = 0;
  std::uint32_t shard_count = 1;
  std::int64_t block_size = 0;
  std::int64_t block_stride = 0;
};

// How a tensor's elements lie in its shards. The shards form a grid with one axis for each mode, of
// that mode's shard_count.
struct CopyLayout {
  // 1, 2, 4, 8 or 16.
  std::uint32_t element_bytes = 0;
  std::vector<Mode> modes;
  // The device of each shard: the grid in row-major order, and again for each further replica.
  std::vector<std::string> devices;
  // How many copies there are of the grid. All of a destination's are written, and any of a
  // source's may be read.
  std::uint32_t replicas = 1;
};

// The two sides of a copy. Each mode has a label, and modes with equal labels pair up and must have
// equal extents. An empty list of labels stands for 0, 1, 2 and so on.
struct CopySpec {
  CopyLayout destination;
  std::vector<std::int32_t> destination_labels = {};
  CopyLayout source;
  std::vector<std::int32_t> source_labels = {};
};

struct CopyPlanInfo {
  // The distinct devices of all shards, in the order in which a run takes their streams.
  std::vector<std::string> devices;
  // The scratch memory that each run takes from the tenant's quota: by device, and pinned on the
  // host.
  std::map<std::string, std::uint64_t> workspace_bytes;
  std::uint64_t host_workspace_bytes = 0;
};

}  // namespace gpumemd
