#include "server/persistence/checksum.h"

#define XXH_INLINE_ALL  // So the daemon needs no library for it.
#include <xxhash.h>

namespace gpumemd::server {

std::uint64_t Checksum(Bytes bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace gpumemd::server
