// The lossless packing of floating-point values, as the CPU's and the GPUs' code share it.
// docs/formats.md specifies it. It is stored on disk, so every later release must go on reading it.
//
// The exponents of trained weights take few values. Each tile of values has a window of seven, and
// a value has a 3-bit code in place of its exponent: its place in the window, or an escape.

#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GPUMEMD_ANY_DEVICE __host__ __device__ __forceinline__
#else
#define GPUMEMD_ANY_DEVICE inline
#endif

namespace gpumemd::packing {

// How bytes are packed. Any codec keeps any bytes, but shrinks only those of its type.
enum class Codec : std::uint8_t { kRaw, kBF16, kF16, kF32, kE4M3, kE5M2 };
inline constexpr Codec kLastCodec = Codec::kE5M2;

// The most that is packed in one piece.
inline constexpr std::uint32_t kChunkBytes = 4 << 20;
inline constexpr std::uint32_t kTileValues = 512;
inline constexpr std::uint32_t kBitPlaneBytes = kTileValues / 8;
inline constexpr std::uint32_t kCodeBits = 3;
// Also the size of a window.
inline constexpr std::uint32_t kEscape = 7;

// A floating-point type: from the top, a sign, an exponent and a mantissa.
struct FloatFormat {
  GPUMEMD_ANY_DEVICE std::uint32_t mantissa_bits() const { return (8 * bytes) - 1 - exponent_bits; }
  GPUMEMD_ANY_DEVICE std::uint32_t bit_planes() const { return kCodeBits + 8 - exponent_bits; }

  GPUMEMD_ANY_DEVICE std::uint32_t Exponent(std::uint32_t value) const {
    return (value >> mantissa_bits()) & ((1U << exponent_bits) - 1);
  }
  // The sign and the mantissa, side by side.
  GPUMEMD_ANY_DEVICE std::uint32_t Rest(std::uint32_t value) const {
    return (value & mantissa_mask()) | ((value >> exponent_bits) & (mantissa_mask() + 1));
  }
  GPUMEMD_ANY_DEVICE std::uint32_t Join(std::uint32_t exponent, std::uint32_t rest) const {
    return (rest & mantissa_mask()) | (exponent << mantissa_bits()) |
           ((rest & (mantissa_mask() + 1)) << exponent_bits);
  }
  GPUMEMD_ANY_DEVICE std::uint32_t mantissa_mask() const { return (1U << mantissa_bits()) - 1; }

  std::uint32_t bytes;
  std::uint32_t exponent_bits;
};

// `codec` is not kRaw.
constexpr FloatFormat FormatOf(Codec codec) {
  constexpr FloatFormat kFormats[] = {{2, 8}, {2, 5}, {4, 8}, {1, 4}, {1, 5}};
  return kFormats[static_cast<int>(codec) - 1];
}

// Where the parts of a packed chunk begin. The tiles' bodies come first.
struct Sections {
  Sections() = default;
  // `size` is that of the plain chunk.
  Sections(FloatFormat format, std::uint32_t size)
      : tiles(size / (kTileValues * format.bytes)),
        body_bytes((kTileValues * (format.bytes - 1)) + (kBitPlaneBytes * format.bit_planes())),
        headers(tiles * body_bytes),
        tail(headers + (4 * tiles)),
        tail_bytes(size % (kTileValues * format.bytes)),
        escapes(tail + tail_bytes) {}

  std::uint32_t tiles = 0;
  std::uint32_t body_bytes = 0;
  std::uint32_t headers = 0;
  std::uint32_t tail = 0;  // The bytes that fill no tile, as they are.
  std::uint32_t tail_bytes = 0;
  std::uint32_t escapes = 0;
};

// A tile's header has the lowest exponent of its window, and above that the number of escapes in
// earlier tiles. While a chunk is measured, it has the number of the tile's own instead.
inline constexpr std::uint32_t kBaseBits = 8;
inline constexpr std::uint32_t kBaseMask = (1U << kBaseBits) - 1;

// A packer tries this many adjacent windows.
inline constexpr std::uint32_t kTriedWindows = 4;

// The lowest of them, from the sum and count of a tile's exponents that are not zero. The mean,
// unlike the maximum, is not led astray by the few very large weights that models have.
GPUMEMD_ANY_DEVICE std::uint32_t LowestBase(std::uint32_t sum, std::uint32_t count) {
  const std::uint32_t mean = count == 0 ? 0 : (sum + (count / 2)) / count;
  return mean > 5 ? mean - 5 : 0;
}

// Turns measured headers into final ones, and returns the size of the packed chunk.
inline std::uint32_t FinishHeaders(const Sections& sections, std::uint32_t* headers) {
  std::uint32_t escapes = 0;
  for (std::uint32_t tile = 0; tile < sections.tiles; ++tile) {
    const std::uint32_t measured = headers[tile];
    headers[tile] = (escapes << kBaseBits) | (measured & kBaseMask);
    escapes += measured >> kBaseBits;
  }
  return sections.escapes + escapes;
}

// What a GPU does to a chunk.
enum class Step : std::uint8_t {
  kMeasure,  // Writes the measured headers to their place in `packed`.
  kFinish,   // Does as FinishHeaders there.
  kPack,     // Reads the final headers from there, and writes all else.
  kUnpack,
  kCompare,  // Sets the word at `flag` to 1 unless `plain` and `packed` have the same `size` bytes.
  // The rest are of server/device/patch.h, and take only the whole leaves or tiles of `size` bytes.
  kHashLeaves,    // Writes their hashes to `packed`.
  kCountChanges,  // Writes there how many words of each differ between `earlier` and `plain`.
  kWritePatch,    // Reads the headers from there, and writes the bodies.
  kApplyPatch,    // The patch must have been checked.
};

// A step with its arguments. The addresses are in the GPU's own memory, and multiples of 16.
template <typename Address>
struct Call {
  Step step;
  FloatFormat format;
  Sections sections;
  Address plain;
  Address packed;
  std::uint32_t size;  // Of `packed`.
  Address flag;
  Address earlier;
};

// As a kernel takes it.
using KernelCall = Call<std::uint64_t>;

}  // namespace gpumemd::packing
