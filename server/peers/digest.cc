#include "server/peers/digest.h"

#include <algorithm>
#include <map>

#include "common/status.h"
#include "server/persistence/encoding.h"
#include "server/sources/sha.h"
#include "server/sync/parallel.h"

namespace gpumemd::server {
namespace {

constexpr int kHashers = 8;

// It has no block, address or device, which differ from one daemon to the next.
std::string EncodeLayout(const BundleChunks& version, const std::string& bytes_digest) {
  const Bundle& bundle = version.bundle();
  Encoder write("gpumemd digest\n\n");
  write(bytes_digest, bundle.manifest->metadata);
  for (const bool files : {false, true}) {
    write(std::ranges::count(bundle.manifest->tensors, files, &Manifest::Tensor::is_file));
    for (const auto& [name, buffer, layout, is_file] : bundle.manifest->tensors) {
      if (is_file != files) continue;
      const Footprint::Buffer& range = bundle.footprint->buffers[buffer];
      write(name, buffer, range.storage, range.offset, range.size, layout.dtype(), layout.shape(),
            layout.strides(), layout.offset_bytes());
    }
  }
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::size_t> by_end;
  for (const Chunk& chunk : version.chunks()) {
    by_end.emplace(std::pair(chunk.block, chunk.offset + chunk.size), by_end.size());
  }
  for (const auto& [pool, block, offset, size] : bundle.footprint->storages) {
    write(size);
    if (size == 0) continue;
    const std::size_t first = by_end.upper_bound({block, offset})->second;
    write(first, offset - version.chunks()[first].offset);
  }
  return write.Take();
}

}  // namespace

absl::StatusOr<Content::Digests> DigestsOf(const BundleChunks& bundle, Interrupt interrupt) {
  Content& content = bundle.content();
  std::unique_lock lock(content.hashing(), std::defer_lock);
  while (!lock.try_lock_until(std::chrono::system_clock::now() + std::chrono::milliseconds(20))) {
    RETURN_IF_ERROR(interrupt());
  }
  if (auto known = content.digests()) return *std::move(known);

  const auto hash = [&bundle](int, std::uint64_t index, Interrupt) {
    return bundle.Hash(index).status();
  };
  RETURN_IF_ERROR(InParallel(kHashers, bundle.chunks().size(), hash, interrupt));
  Encoder write("");
  for (std::size_t index = 0; index < bundle.chunks().size(); ++index) {
    ASSIGN_OR_RETURN(const ChunkHash known, bundle.Hash(index));
    write(bundle.chunks()[index].size, known[0], known[1]);
  }
  Content::Digests digests{Sha256Hex(write.Take())};
  digests.of_bundle = Sha256Hex(EncodeLayout(bundle, digests.of_bytes));
  content.set_digests(digests);
  return digests;
}

}  // namespace gpumemd::server
