#include "server/tiers/chunks.h"

#include <algorithm>
#include <array>

namespace gpumemd::server {
namespace {

using packing::Codec;

// Bytes of one block.
struct BlockRange {
  std::uint64_t block;
  std::uint64_t begin;
  std::uint64_t end;
  Codec codec = Codec::kRaw;
  auto operator<=>(const BlockRange&) const = default;
};

Codec CodecFor(Dtype dtype) {
  switch (dtype) {
    case Dtype::kBF16:
      return Codec::kBF16;
    case Dtype::kF16:
      return Codec::kF16;
    case Dtype::kF32:
    case Dtype::kC64:
      return Codec::kF32;
    case Dtype::kF8E4M3:
    case Dtype::kF8E4M3Fnuz:
      return Codec::kE4M3;
    case Dtype::kF8E5M2:
    case Dtype::kF8E5M2Fnuz:
      return Codec::kE5M2;
    default:
      return Codec::kRaw;
  }
}

// Sorts the ranges, and joins those of one codec that have only padding between them.
std::vector<BlockRange> Joined(std::vector<BlockRange> ranges) {
  std::ranges::sort(ranges);
  std::vector<BlockRange> joined;
  for (const BlockRange& range : ranges) {
    if (joined.empty() || joined.back().block != range.block ||
        joined.back().codec != range.codec ||
        RoundUp(joined.back().end, Chunk::kAlignment) < range.begin) {
      joined.push_back(range);
    }
    joined.back().end = std::max(joined.back().end, range.end);
  }
  return joined;
}

std::vector<BlockRange> TensorRanges(const Bundle& bundle) {
  std::vector<BlockRange> ranges;
  for (const Manifest::Tensor& tensor : bundle.manifest->tensors) {
    const Footprint::Buffer& buffer = bundle.footprint->buffers[tensor.buffer];
    const Footprint::Storage& storage = bundle.footprint->storages[buffer.storage];
    const std::uint64_t start = storage.offset + buffer.offset;
    const TensorLayout& layout = tensor.layout;
    if (layout.size_bytes() == 0) continue;
    ranges.push_back({storage.block, start + layout.begin_byte(), start + layout.end_byte(),
                      CodecFor(layout.dtype())});
  }
  return Joined(std::move(ranges));
}

}  // namespace

std::vector<Chunk> PlanChunks(const Bundle& bundle) {
  std::vector<BlockRange> stored;
  for (const auto& [pool, block, offset, size] : bundle.footprint->storages) {
    if (size > 0) stored.push_back({block, offset, offset + size});
  }
  std::vector<Chunk> chunks;
  for (const BlockRange& range : Joined(std::move(stored))) {
    for (std::uint64_t offset = range.begin; offset < range.end; offset += packing::kChunkBytes) {
      chunks.push_back(
          {range.block, offset, std::min<std::uint64_t>(packing::kChunkBytes, range.end - offset)});
    }
  }

  std::vector<std::array<std::uint64_t, static_cast<int>(packing::kLastCodec) + 1>> votes(
      chunks.size());
  const auto end_of = [](const Chunk& chunk) {
    return std::pair(chunk.block, chunk.offset + chunk.size);
  };
  for (const BlockRange& range : TensorRanges(bundle)) {
    for (auto chunk =
             std::ranges::upper_bound(chunks, std::pair(range.block, range.begin), {}, end_of);
         chunk != chunks.end() && chunk->block == range.block && chunk->offset < range.end;
         ++chunk) {
      votes[chunk - chunks.begin()].at(static_cast<int>(range.codec)) +=
          std::min(range.end, chunk->offset + chunk->size) - std::max(range.begin, chunk->offset);
    }
  }
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    chunks[i].codec = static_cast<Codec>(std::ranges::max_element(votes[i]) - votes[i].begin());
  }
  return chunks;
}

}  // namespace gpumemd::server
