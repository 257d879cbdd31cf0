// Each loop over a tile does one thing to whole arrays, so that the compiler vectorizes it. Bit
// planes are gathered and spread eight values at a time, in 64-bit words.

#include "server/device/cpu/packing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <tuple>
#include <vector>

namespace gpumemd::packing {
namespace {

static_assert(std::endian::native == std::endian::little);

using TileBytes = std::array<std::uint8_t, kTileValues>;
constexpr std::uint64_t kLowBits = 0x0101010101010101;

template <typename T>
T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// For each byte, a word that has its bits as the lowest of eight bytes.
constexpr std::array<std::uint64_t, 256> kSpread = [] {
  std::array<std::uint64_t, 256> words{};
  for (std::uint64_t byte = 0; byte < words.size(); ++byte) {
    for (int bit = 0; bit < 8; ++bit) words[byte] |= (byte >> bit & 1) << (8 * bit);
  }
  return words;
}();

// Calls `visit` with the index of each value whose code is the escape, in order.
void EachEscape(const std::uint8_t* planes, auto visit) {
  for (std::uint32_t byte = 0; byte < kBitPlaneBytes; byte += 8) {
    std::uint64_t mask = ~std::uint64_t{0};
    for (std::uint32_t plane = 0; plane < kCodeBits; ++plane) {
      mask &= Load<std::uint64_t>(planes + (plane * kBitPlaneBytes) + byte);
    }
    for (; mask != 0; mask &= mask - 1) visit((8 * byte) + std::countr_zero(mask));
  }
}

template <Codec kCodec>
class Tiles {
 public:
  static std::uint32_t Measure(const std::byte* plain) {
    const TileBytes exponents = ExponentsOf(plain);
    std::uint32_t sum = 0;
    std::uint16_t count = 0;
    for (const std::uint8_t exponent : exponents) sum += exponent;
    for (const std::uint8_t exponent : exponents) count += exponent != 0 ? 1 : 0;
    const std::uint32_t lowest = LowestBase(sum, count);
    std::uint32_t best = UINT32_MAX;
    for (std::uint32_t base = lowest; base < lowest + kTriedWindows; ++base) {
      std::uint16_t escapes = 0;
      for (const std::uint8_t exponent : exponents) {
        escapes += CodeOf(exponent, base) == kEscape ? 1 : 0;
      }
      best = std::min(best, (escapes << kBaseBits) | base);
    }
    return best;
  }

  static void Pack(const std::byte* __restrict plain, std::uint32_t base,
                   std::uint8_t* __restrict body, std::uint8_t* escapes) {
    const TileBytes exponents = ExponentsOf(plain);
    TileBytes symbols;
    for (std::uint32_t i = 0; i < kTileValues; ++i) {
      const auto rest = static_cast<Word>(kFormat.Rest(Load<Word>(plain + (i * sizeof(Word)))));
      for (std::uint32_t plane = 0; plane < kBytePlanes; ++plane) {
        body[(plane * kTileValues) + i] = rest >> (8 * plane);
      }
      symbols[i] = CodeOf(exponents[i], base) | (rest >> (8 * kBytePlanes) << kCodeBits);
    }
    std::uint8_t* planes = body + (kBytePlanes * kTileValues);
    for (std::uint32_t byte = 0; byte < kBitPlaneBytes; ++byte) {
      const auto eight = Load<std::uint64_t>(&symbols[8 * byte]);
      for (std::uint32_t plane = 0; plane < kFormat.bit_planes(); ++plane) {
        planes[(plane * kBitPlaneBytes) + byte] =
            ((eight >> plane) & kLowBits) * 0x0102040810204080 >> 56;
      }
    }
    EachEscape(planes, [&](std::uint32_t i) { *escapes++ = exponents[i]; });
  }

  // Returns false if `escapes` has too few.
  static bool Unpack(const std::uint8_t* __restrict body, std::uint32_t base, Bytes escapes,
                     std::byte* __restrict plain) {
    const std::uint8_t* planes = body + (kBytePlanes * kTileValues);
    TileBytes symbols;
    for (std::uint32_t byte = 0; byte < kBitPlaneBytes; ++byte) {
      std::uint64_t eight = 0;
      for (std::uint32_t plane = 0; plane < kFormat.bit_planes(); ++plane) {
        eight |= kSpread[planes[(plane * kBitPlaneBytes) + byte]] << plane;
      }
      std::memcpy(&symbols[8 * byte], &eight, sizeof eight);
    }
    TileBytes exponents;
    for (std::uint32_t i = 0; i < kTileValues; ++i) exponents[i] = base + (symbols[i] & kEscape);
    std::size_t taken = 0;
    EachEscape(planes, [&](std::uint32_t i) {
      if (taken++ < escapes.size()) exponents[i] = static_cast<std::uint8_t>(escapes[taken - 1]);
    });
    for (std::uint32_t i = 0; i < kTileValues; ++i) {
      Word rest = static_cast<Word>(symbols[i] >> kCodeBits) << (8 * kBytePlanes);
      for (std::uint32_t plane = 0; plane < kBytePlanes; ++plane) {
        rest |= body[(plane * kTileValues) + i] << (8 * plane);
      }
      const auto value = static_cast<Word>(kFormat.Join(exponents[i], rest));
      std::memcpy(plain + (i * sizeof value), &value, sizeof value);
    }
    return taken <= escapes.size();
  }

 private:
  static constexpr FloatFormat kFormat = FormatOf(kCodec);
  static constexpr std::uint32_t kBytePlanes = kFormat.bytes - 1;
  using Word = std::tuple_element_t<kFormat.bytes / 2,
                                    std::tuple<std::uint8_t, std::uint16_t, std::uint32_t>>;

  // Windows wrap around, as bytes do.
  static std::uint8_t CodeOf(std::uint8_t exponent, std::uint8_t base) {
    return std::min<std::uint8_t>(exponent - base, kEscape);
  }

  static TileBytes ExponentsOf(const std::byte* plain) {
    TileBytes exponents;
    for (std::uint32_t i = 0; i < kTileValues; ++i) {
      exponents[i] = kFormat.Exponent(Load<Word>(plain + (i * sizeof(Word))));
    }
    return exponents;
  }
};

struct TileFunctions {
  template <Codec kCodec>
  static constexpr TileFunctions Of() {
    return {Tiles<kCodec>::Measure, Tiles<kCodec>::Pack, Tiles<kCodec>::Unpack};
  }

  std::uint32_t (*measure)(const std::byte*);
  void (*pack)(const std::byte*, std::uint32_t, std::uint8_t*, std::uint8_t*);
  bool (*unpack)(const std::uint8_t*, std::uint32_t, Bytes, std::byte*);
};

TileFunctions FunctionsOf(Codec codec) {
  using enum Codec;
  constexpr std::array kAll = {TileFunctions::Of<kBF16>(), TileFunctions::Of<kF16>(),
                               TileFunctions::Of<kF32>(), TileFunctions::Of<kE4M3>(),
                               TileFunctions::Of<kE5M2>()};
  return kAll.at(static_cast<int>(codec) - 1);
}

}  // namespace

std::uint32_t Measure(Codec codec, Bytes plain) { return Pack(codec, plain, {}); }

std::uint32_t Pack(Codec codec, Bytes plain, MutableBytes packed) {
  const TileFunctions functions = FunctionsOf(codec);
  const Sections sections(FormatOf(codec), plain.size());
  const std::size_t tile_bytes = kTileValues * FormatOf(codec).bytes;
  std::vector<std::uint32_t> headers(sections.tiles);
  for (std::size_t tile = 0; tile < headers.size(); ++tile) {
    headers[tile] = functions.measure(&plain[tile * tile_bytes]);
  }
  const std::uint32_t size = FinishHeaders(sections, headers.data());
  if (size > packed.size()) return size;

  auto* out = reinterpret_cast<std::uint8_t*>(packed.data());
  for (std::size_t tile = 0; tile < headers.size(); ++tile) {
    functions.pack(&plain[tile * tile_bytes], headers[tile] & kBaseMask,
                   out + (tile * sections.body_bytes),
                   out + sections.escapes + (headers[tile] >> kBaseBits));
  }
  std::ranges::copy(std::as_bytes(std::span(headers)), packed.begin() + sections.headers);
  std::ranges::copy(plain.last(sections.tail_bytes), packed.begin() + sections.tail);
  return size;
}

bool Unpack(Codec codec, Bytes packed, MutableBytes plain) {
  const TileFunctions functions = FunctionsOf(codec);
  const Sections sections(FormatOf(codec), plain.size());
  const std::size_t tile_bytes = kTileValues * FormatOf(codec).bytes;
  if (packed.size() < sections.escapes) return false;
  const Bytes escapes = packed.subspan(sections.escapes);
  const auto* in = reinterpret_cast<const std::uint8_t*>(packed.data());
  for (std::size_t tile = 0; tile < sections.tiles; ++tile) {
    const auto header = Load<std::uint32_t>(in + sections.headers + (4 * tile));
    if (header >> kBaseBits > escapes.size() ||
        !functions.unpack(in + (tile * sections.body_bytes), header & kBaseMask,
                          escapes.subspan(header >> kBaseBits), &plain[tile * tile_bytes])) {
      return false;
    }
  }
  std::ranges::copy(packed.subspan(sections.tail, sections.tail_bytes),
                    plain.end() - sections.tail_bytes);
  return true;
}

}  // namespace gpumemd::packing
