// What the host tells the copy kernels.
//
// The kernels are templates over a `Block`, which stands for one thread block and its memory. So
// they compile for the host as well, where the tests run them with every access checked.

#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GPUMEMD_KERNEL_CODE __device__ __forceinline__
#define GPUMEMD_UNROLL _Pragma("unroll")
#define GPUMEMD_NO_UNROLL _Pragma("unroll 1")
#else
#define GPUMEMD_KERNEL_CODE inline
#define GPUMEMD_UNROLL
#define GPUMEMD_NO_UNROLL
#endif

// Each kernel exists for each of these words, and is named for its size: "CopyTiled4".
#define GPUMEMD_KERNEL_WORDS(F) \
  F(1, std::uint8_t)            \
  F(2, std::uint16_t)           \
  F(4, std::uint32_t)           \
  F(8, std::uint64_t)           \
  F(16, ::gpumemd::kernels::Chunk)

namespace gpumemd::kernels {

inline constexpr std::uint32_t kThreads = 256;

// A launch moves fewer than 2^31 words, so that they can be counted in 32 bits. Offsets have 64.
inline constexpr int kMaxRank = 31;
inline constexpr std::int64_t kMaxWords = (std::int64_t{1} << kMaxRank) - 1;

// The widest access.
inline constexpr std::uint32_t kChunkBytes = 16;
struct alignas(kChunkBytes) Chunk {
  std::uint32_t parts[4];
};

// The unit of the GPU's caches. Writing part of one costs as much as writing several whole.
inline constexpr std::uint32_t kSectorBytes = 32;

// Divides numbers below 2^31 with a multiplication (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(std::int64_t value) : value_(static_cast<std::uint32_t>(value)) {
    while ((std::int64_t{1} << shift_) < value) ++shift_;
    multiplier_ =
        static_cast<std::uint32_t>(((((std::int64_t{1} << shift_) - value) << 32) / value) + 1);
  }

  GPUMEMD_KERNEL_CODE std::uint32_t value() const { return value_; }

  // Divides `number` and returns the remainder.
  GPUMEMD_KERNEL_CODE std::uint32_t TakeDigit(std::uint32_t& number) const {
    const std::uint32_t whole = number;
    const auto high = static_cast<std::uint32_t>((std::uint64_t{whole} * multiplier_) >> 32);
    number = (high + whole) >> shift_;
    return whole - (number * value_);
  }

 private:
  std::uint32_t value_ = 1;
  std::uint32_t multiplier_ = 1;
  std::uint32_t shift_ = 0;
};

// A mixed radix, least significant digit first.
template <typename Digit, int kCapacity>
struct Radix {
  void Add(const Digit& digit) { digits[size++] = digit; }

  std::uint32_t size = 0;
  Digit digits[kCapacity];
};

// All strides and offsets below are in bytes.

struct DirectArguments {
  static constexpr std::uint32_t kWordsPerThread = 4;

  struct Digit {
    Divisor extent;
    std::int64_t to;
    std::int64_t from;
  };

  std::uint64_t to;
  std::uint64_t from;
  std::uint32_t words;
  Radix<Digit, kMaxRank> radix;
};

// A tile has fewer than 2^16 bytes.
inline constexpr int kMaxTileRank = 16;

// One end of a tile: rows that are each contiguous in global memory, and their image in shared
// memory. The two addresses of a byte are equal modulo kChunkBytes.
struct TileImage {
  struct Digit {
    Divisor extent;
    std::uint32_t shared;
    std::int64_t global;
  };

  // The lowest address of the first tile.
  std::uint64_t address;
  // Where in shared memory the image and the table of its rows are.
  std::uint32_t buffer;
  std::uint32_t table;
  std::uint32_t row_bytes;
  std::uint32_t rows;
  // How many chunks one row may need moved.
  std::uint32_t row_chunks;
  Divisor by_row_chunks;
  // Whether all rows start and end between chunks.
  bool aligned;
  Radix<Digit, kMaxTileRank> radix;
};

// How words get from one image to the other. A thread takes a strand: every `spacing`th step of a
// line through the tile.
struct TileShuffle {
  struct Digit {
    Divisor extent;
    std::int32_t to;
    std::int32_t from;
    // 1 for the digit that tells a line's strands apart, else 0.
    std::uint32_t step;
  };

  std::uint32_t strands;
  std::uint32_t line_steps;
  std::uint32_t spacing;
  // From one of a strand's steps to its next.
  std::int32_t to_stride;
  std::int32_t from_stride;
  // Where in the source's image index zero is.
  std::int32_t from_origin;
  // Whether a step is a chunk, gathered from words `gather_stride` apart, rather than one word.
  bool gathers;
  std::int32_t gather_stride;
  Radix<Digit, kMaxTileRank> radix;
};

struct TiledArguments {
  // Tile i starts at index min(i * step, last). The last tile thus overlaps the one before, and
  // writes some bytes again, so that no tile is partial.
  struct Digit {
    Divisor count;
    std::uint32_t step;
    std::uint32_t last;
    // Whether neighbours continue the destination's rows, and overlap so far that each can leave
    // a split sector to the other.
    bool trims;
    std::int64_t to;
    std::int64_t from;
  };

  TileImage to;
  TileImage from;
  TileShuffle shuffle;
  Radix<Digit, kMaxRank> radix;
};

static_assert(sizeof(TiledArguments) <= 4096, "older drivers take no larger arguments");

}  // namespace gpumemd::kernels
