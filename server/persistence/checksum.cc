#include "server/persistence/checksum.h"

#define XXH_INLINE_ALL  // So the daemon needs no library for it.
#include <xxhash.h>

namespace gpumemd::server {

std::uint64_t Checksum(Bytes bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::array<std::uint64_t, 2> WideChecksum(Bytes bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

std::uint64_t LeafChecksum(Bytes bytes) { return XXH64(bytes.data(), bytes.size(), 0); }

}  // namespace gpumemd::server
