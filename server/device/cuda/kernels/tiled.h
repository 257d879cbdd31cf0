// The kernel that permutes through shared memory. Each block takes one tile, and
//
//   1. fetches the source's rows into an image, in whole aligned chunks,
//   2. shuffles the words into an image of the destination's rows, and
//   3. stores those, in aligned chunks but for their edges.
//
// Global memory thus sees wide accesses whatever the word size, the extents and the alignment. A
// row may span several axes, so narrow ones such as RGB cost nothing. A fetch reads the bytes that
// share a chunk with the source; a store writes only the destination's.

#pragma once

#include "server/device/cuda/kernels/arguments.h"

namespace gpumemd::kernels {

// A row's offsets from the start of its tile, in global memory and in the image.
class Row {
 public:
  Row() = default;
  GPUMEMD_KERNEL_CODE Row(std::uint64_t global, std::uint32_t shared)
      : bits_((global << 16) | shared) {}

  GPUMEMD_KERNEL_CODE std::uint64_t global() const { return bits_ >> 16; }
  GPUMEMD_KERNEL_CODE std::uint32_t shared() const { return bits_ & 0xFFFF; }

 private:
  std::uint64_t bits_;
};

// A byte of a tile, in both memories.
struct Place {
  std::uint64_t global;
  std::uint32_t shared;
};

template <typename Word, typename Block>
class TiledCopy {
 public:
  GPUMEMD_KERNEL_CODE TiledCopy(const TiledArguments& arguments, Block& block)
      : arguments_(arguments), block_(block) {}

  GPUMEMD_KERNEL_CODE void Run() {
    const Tile tile = Locate(block_.index());
    block_.EachThread([&](std::uint32_t thread) { ListRows(arguments_.from, thread); });
    block_.Synchronize();
    block_.EachThread([&](std::uint32_t thread) {
      Fetch(tile, thread);
      ListRows(arguments_.to, thread);
    });
    block_.AwaitFetches();
    block_.Synchronize();
    block_.EachThread([&](std::uint32_t thread) { Shuffle(tile, thread); });
    block_.Synchronize();
    block_.EachThread([&](std::uint32_t thread) {
      StoreChunks(tile, thread);
      if (!arguments_.to.aligned && !(tile.trims_head && tile.trims_tail)) StoreEdges(tile, thread);
    });
  }

 private:
  static constexpr std::uint32_t kWordBytes = sizeof(Word);
  static constexpr std::uint32_t kChunkWords = kChunkBytes / kWordBytes;

  struct Tile {
    // The lowest byte of each end.
    Place to;
    Place from;
    // Whether a neighbour stores the sector in which a row starts, and that in which it ends.
    bool trims_head;
    bool trims_tail;
  };

  static GPUMEMD_KERNEL_CODE std::uint32_t PastChunk(std::uint64_t address) {
    return static_cast<std::uint32_t>(address) % kChunkBytes;
  }

  GPUMEMD_KERNEL_CODE Tile Locate(std::uint32_t number) const {
    std::uint64_t to = arguments_.to.address;
    std::uint64_t from = arguments_.from.address;
    bool trims_head = false;
    bool trims_tail = false;
    GPUMEMD_NO_UNROLL
    for (std::uint32_t d = 0; d < arguments_.radix.size; ++d) {
      const TiledArguments::Digit& digit = arguments_.radix.digits[d];
      const std::uint32_t regular = digit.count.TakeDigit(number) * digit.step;
      const std::uint32_t start = regular < digit.last ? regular : digit.last;
      to += start * digit.to;
      from += start * digit.from;
      if (digit.trims) {
        trims_head = start > 0;
        trims_tail = start < digit.last;
      }
    }
    return {{to, arguments_.to.buffer + PastChunk(to)},
            {from, arguments_.from.buffer + PastChunk(from)},
            trims_head,
            trims_tail};
  }

  GPUMEMD_KERNEL_CODE void ListRows(const TileImage& image, std::uint32_t thread) {
    GPUMEMD_NO_UNROLL
    for (std::uint32_t row = thread; row < image.rows; row += kThreads) {
      Place place{};
      std::uint32_t rest = row;
      GPUMEMD_NO_UNROLL
      for (std::uint32_t d = 0; d < image.radix.size; ++d) {
        const TileImage::Digit& digit = image.radix.digits[d];
        const std::uint32_t position = digit.extent.TakeDigit(rest);
        place.global += position * digit.global;
        place.shared += position * digit.shared;
      }
      block_.Put(image.table + (row * sizeof(Row)), Row(place.global, place.shared));
    }
  }

  GPUMEMD_KERNEL_CODE Place RowStart(const TileImage& image, Place tile, std::uint32_t row) const {
    const Row entry = block_.template Get<Row>(image.table + (row * sizeof(Row)));
    return {tile.global + entry.global(), tile.shared + entry.shared()};
  }

  GPUMEMD_KERNEL_CODE void Fetch(const Tile& tile, std::uint32_t thread) {
    const TileImage& image = arguments_.from;
    for (std::uint32_t item = thread; item < image.rows * image.row_chunks; item += kThreads) {
      std::uint32_t row = item;
      const std::uint32_t offset = image.by_row_chunks.TakeDigit(row) * kChunkBytes;
      const Place start = RowStart(image, tile.from, row);
      const std::uint32_t lead = PastChunk(start.shared);
      if (offset < lead + image.row_bytes) {
        block_.Fetch(start.shared - lead + offset, start.global - lead + offset);
      }
    }
  }

  GPUMEMD_KERNEL_CODE void Shuffle(const Tile& tile, std::uint32_t thread) {
    const TileShuffle& shuffle = arguments_.shuffle;
    GPUMEMD_NO_UNROLL
    for (std::uint32_t strand = thread; strand < shuffle.strands; strand += kThreads) {
      std::uint32_t to = tile.to.shared;
      std::uint32_t from = tile.from.shared + shuffle.from_origin;
      std::uint32_t step = 0;
      std::uint32_t rest = strand;
      GPUMEMD_NO_UNROLL
      for (std::uint32_t d = 0; d < shuffle.radix.size; ++d) {
        const TileShuffle::Digit& digit = shuffle.radix.digits[d];
        const std::uint32_t position = digit.extent.TakeDigit(rest);
        to += position * digit.to;
        from += position * digit.from;
        step += position * digit.step;
      }
      if constexpr (kWordBytes <= 4) {
        if (shuffle.gathers) {
          GatherStrand(to, from, step);
          continue;
        }
      }
      MoveStrand(to, from, step);
    }
  }

  GPUMEMD_KERNEL_CODE void MoveStrand(std::uint32_t to, std::uint32_t from, std::uint32_t step) {
    const TileShuffle& shuffle = arguments_.shuffle;
    // Several loads before the first store, which the compiler would not move them past.
    constexpr std::uint32_t kBatch = kWordBytes < 8 ? 8 : 2;
    GPUMEMD_NO_UNROLL
    for (; step + ((kBatch - 1) * shuffle.spacing) < shuffle.line_steps;
         step += kBatch * shuffle.spacing) {
      Word words[kBatch];
      GPUMEMD_UNROLL
      for (Word& word : words) {
        word = block_.template Get<Word>(from);
        from += shuffle.from_stride;
      }
      GPUMEMD_UNROLL
      for (const Word& word : words) {
        block_.Put(to, word);
        to += shuffle.to_stride;
      }
    }
    GPUMEMD_NO_UNROLL
    for (; step < shuffle.line_steps; step += shuffle.spacing) {
      block_.Put(to, block_.template Get<Word>(from));
      from += shuffle.from_stride;
      to += shuffle.to_stride;
    }
  }

  GPUMEMD_KERNEL_CODE void GatherStrand(std::uint32_t to, std::uint32_t from, std::uint32_t step) {
    const TileShuffle& shuffle = arguments_.shuffle;
    GPUMEMD_NO_UNROLL
    for (; step < shuffle.line_steps; step += shuffle.spacing) {
      Chunk chunk{};
      GPUMEMD_UNROLL
      for (std::uint32_t i = 0; i < kChunkWords; ++i) {
        const std::uint32_t word = block_.template Get<Word>(from + (i * shuffle.gather_stride));
        chunk.parts[i * kWordBytes / 4] += word << (i * kWordBytes % 4 * 8);
      }
      block_.Put(to, chunk);
      from += shuffle.from_stride;
      to += shuffle.to_stride;
    }
  }

  // Chunks are counted from the start of a sector, so that one instruction stores both of its
  // halves.
  GPUMEMD_KERNEL_CODE void StoreChunks(const Tile& tile, std::uint32_t thread) {
    const TileImage& image = arguments_.to;
    const std::uint32_t head_mask = tile.trims_head ? kSectorBytes - 1 : 0;
    const std::uint32_t tail_mask = tile.trims_tail ? kSectorBytes - 1 : 0;
    for (std::uint32_t item = thread; item < image.rows * image.row_chunks; item += kThreads) {
      std::uint32_t row = item;
      const std::uint32_t offset = image.by_row_chunks.TakeDigit(row) * kChunkBytes;
      const Place start = RowStart(image, tile.to, row);
      const std::uint32_t lead = static_cast<std::uint32_t>(start.global) % kSectorBytes;
      const std::uint32_t begin = (lead + head_mask) & ~head_mask;
      const std::uint32_t end = (lead + image.row_bytes) & ~tail_mask;
      if (offset >= begin && offset + kChunkBytes <= end) {
        block_.Store(start.global - lead + offset,
                     block_.template Get<Chunk>(start.shared - lead + offset));
      }
    }
  }

  // Stores the words before each row's first whole chunk and after its last.
  GPUMEMD_KERNEL_CODE void StoreEdges(const Tile& tile, std::uint32_t thread) {
    const TileImage& image = arguments_.to;
    const std::uint32_t inset = thread % kChunkWords * kWordBytes;
    for (std::uint32_t row = thread / kChunkWords; row < image.rows;
         row += kThreads / kChunkWords) {
      const Place start = RowStart(image, tile.to, row);
      const auto store = [&](std::uint32_t offset) {
        block_.Store(start.global + offset, block_.template Get<Word>(start.shared + offset));
      };
      if (inset >= image.row_bytes) continue;
      if (!tile.trims_head && inset < PastChunk(0 - start.shared)) store(inset);
      if (!tile.trims_tail && inset < PastChunk(start.shared + image.row_bytes)) {
        store(image.row_bytes - kWordBytes - inset);
      }
    }
  }

  const TiledArguments& arguments_;
  Block& block_;
};

template <typename Word, typename Block>
GPUMEMD_KERNEL_CODE void CopyTiled(const TiledArguments& arguments, Block& block) {
  TiledCopy<Word, Block>(arguments, block).Run();
}

}  // namespace gpumemd::kernels
