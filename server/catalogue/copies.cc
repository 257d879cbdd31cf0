#include "server/catalogue/copies.h"

#include "common/base/range.h"

namespace gpumemd::server {

bool Chunk::Fits(const Footprint& footprint, std::uint64_t copy_bytes) const {
  if (block >= footprint.blocks.size() || size == 0 || size > packing::kChunkBytes ||
      offset % kAlignment != 0 || position % kAlignment != 0 || codec > packing::kLastCodec ||
      !Range::Within(footprint.blocks[block].size, offset, size, "").ok() ||
      !Range::Within(copy_bytes, position, packed_size, "").ok()) {
    return false;
  }
  if (codec == packing::Codec::kRaw) return packed_size == size;
  return packed_size < size &&
         packed_size >= packing::Sections(packing::FormatOf(codec), size).escapes;
}

std::uint64_t HostCopy::BytesIn(const BlockPool& pool) const {
  return !segments.empty() && segments.front().storage->pool().get() == &pool ? size() : 0;
}

std::uint64_t HostCopy::size() const {
  std::uint64_t bytes = 0;
  for (const Segment& segment : segments) bytes += RoundUp(segment.storage->size(), kBlockBytes);
  return bytes;
}

}  // namespace gpumemd::server
