#include "server/device/cpu/patch.h"

#include <cstring>
#include <utility>

namespace gpumemd::patch {
namespace {

template <typename T>
T At(Bytes bytes, std::size_t offset) {
  T value;
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

void Append(std::string& patch, Bytes bytes) {
  patch.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

void AppendBody(std::string& patch, Bytes earlier, Bytes tile) {
  const std::size_t begin = patch.size();
  for (std::uint32_t offset = 0; offset < kTileBytes; offset += sizeof(std::uint64_t)) {
    if (At<std::uint64_t>(earlier, offset) == At<std::uint64_t>(tile, offset)) continue;
    for (std::uint32_t word = offset; word < offset + sizeof(std::uint64_t); word += 2) {
      const std::uint32_t value = At<std::uint16_t>(tile, word);
      const std::uint32_t entry = ((word / 2) << kValueBits) | value;
      if (value != At<std::uint16_t>(earlier, word))
        Append(patch, std::as_bytes(std::span(&entry, 1)));
    }
    if (patch.size() - begin >= kTileBytes) {
      patch.resize(begin);
      return Append(patch, tile);
    }
  }
}

}  // namespace

std::optional<std::string> Make(Bytes earlier, Bytes plain, std::size_t limit) {
  const std::size_t tiles = plain.size() / kTileBytes;
  std::string patch(4 * tiles, '\0');
  for (std::size_t tile = 0; tile < tiles && patch.size() <= limit; ++tile) {
    AppendBody(patch, earlier.subspan(tile * kTileBytes),
               plain.subspan(tile * kTileBytes, kTileBytes));
    const auto end = static_cast<std::uint32_t>(patch.size() - (4 * tiles));
    std::memcpy(&patch[4 * tile], &end, sizeof end);
  }
  Append(patch, plain.subspan(tiles * kTileBytes));
  return patch.size() <= limit ? std::optional(std::move(patch)) : std::nullopt;
}

bool IsWellFormed(Bytes patch, std::size_t size) {
  const std::size_t tiles = size / kTileBytes;
  if (patch.size() < 4 * tiles) return false;
  std::size_t begin = 0;
  for (std::size_t tile = 0; tile < tiles; ++tile) {
    const std::size_t end = At<std::uint32_t>(patch, 4 * tile);
    if (end < begin || end - begin > kTileBytes || end % kEntryBytes != 0) return false;
    begin = end;
  }
  return patch.size() == (4 * tiles) + begin + (size % kTileBytes);
}

void Apply(Bytes patch, MutableBytes plain) {
  const std::size_t tiles = plain.size() / kTileBytes;
  const Bytes bodies = patch.subspan(4 * tiles);
  std::size_t begin = 0;
  for (std::size_t index = 0; index < tiles; ++index) {
    std::byte* tile = &plain[index * kTileBytes];
    const std::size_t end = At<std::uint32_t>(patch, 4 * index);
    if (end - begin == kTileBytes)
      std::memcpy(tile, &bodies[std::exchange(begin, end)], kTileBytes);
    for (; begin < end; begin += kEntryBytes) {
      const std::size_t word = (At<std::uint32_t>(bodies, begin) >> kValueBits) % kTileWords;
      std::memcpy(tile + (2 * word), &bodies[begin], 2);
    }
  }
  if (begin < bodies.size())
    std::memcpy(&plain[tiles * kTileBytes], &bodies[begin], bodies.size() - begin);
}

}  // namespace gpumemd::patch
