// Hashing a chunk, and patching one version of it into another, as the CPU's and the GPUs' code
// share them. peer.proto specifies both, and daemons of different releases must agree on them.

#pragma once

#include <cstdint>

namespace gpumemd::patch {

// A chunk's hash is made of the XXH64 of each of its whole leaves.
inline constexpr std::uint32_t kLeafBytes = 4096;

// A patch has a header for each whole tile, then their bodies, and then the chunk's tail. A header
// is where its tile's body ends among the bodies. A body has an entry for each word of two bytes
// that has changed, or else, if that would be no shorter, the whole tile.
inline constexpr std::uint32_t kTileBytes = 2048;
inline constexpr std::uint32_t kTileWords = kTileBytes / 2;
// An entry has the word's new value, and above that its index in the tile.
inline constexpr std::uint32_t kEntryBytes = 4;
inline constexpr std::uint32_t kValueBits = 16;

// Turns each tile's number of changed words into its header, and returns the last.
inline std::uint32_t FinishHeaders(std::uint32_t* headers, std::uint32_t tiles) {
  std::uint32_t end = 0;
  for (std::uint32_t tile = 0; tile < tiles; ++tile) {
    const std::uint32_t entry_bytes = headers[tile] * kEntryBytes;
    headers[tile] = end += entry_bytes < kTileBytes ? entry_bytes : kTileBytes;
  }
  return end;
}

}  // namespace gpumemd::patch
