// The kernels that pack and unpack a chunk. They need only outrun the bus, so they are simple: one
// thread packs a tile, or unpacks a group of 32 values.

#pragma once

#include "server/device/cuda/kernels/arguments.h"
#include "server/device/cuda/kernels/patch.h"
#include "server/device/packing.h"

// Their names and functions: for values of 1, 2 and 4 bytes, for the headers, for comparing, and
// those of patch.h.
#define GPUMEMD_PACKING_KERNELS(F)    \
  F(Packing1, PackOrUnpack<1>)        \
  F(Packing2, PackOrUnpack<2>)        \
  F(Packing4, PackOrUnpack<4>)        \
  F(FinishTileHeaders, FinishHeaders) \
  F(CompareBytes, Compare)            \
  F(HashChunk, HashLeaves)            \
  F(PatchChunk, Patch)

namespace gpumemd::kernels {

inline constexpr std::uint32_t kGroupValues = 32;
inline constexpr std::uint32_t kTileGroups = packing::kTileValues / kGroupValues;

inline constexpr std::uint32_t kPackingSharedBytes = 4 * kThreads;

// Which of GPUMEMD_PACKING_KERNELS a call needs.
inline std::uint32_t KernelOf(const packing::KernelCall& call) {
  using packing::Step;
  if (call.step == Step::kFinish) return 3;
  if (call.step == Step::kCompare) return 4;
  if (call.step == Step::kHashLeaves) return 5;
  return call.step > Step::kHashLeaves ? 6 : call.format.bytes / 2;
}

// How many threads a call needs. The tail, or the end of a comparison, has one of its own.
inline std::uint32_t ThreadsOf(const packing::KernelCall& call) {
  using packing::Step;
  if (call.step == Step::kFinish) return kThreads;
  if (call.step == Step::kCompare) return (call.size / kChunkBytes) + 1;
  if (call.step == Step::kHashLeaves) return call.size / patch::kLeafBytes;
  if (call.step > Step::kHashLeaves) return call.size / patch::kTileBytes;
  return (call.sections.tiles * (call.step == Step::kUnpack ? kTileGroups : 1)) + 1;
}

// A group's values of `kBytes` each, in registers.
template <std::uint32_t kBytes>
class Group {
 public:
  static constexpr std::uint32_t kSize = kGroupValues * kBytes;

  template <typename Block>
  GPUMEMD_KERNEL_CODE void Load(Block& block, std::uint64_t address) {
    GPUMEMD_UNROLL
    for (std::uint32_t i = 0; i < kChunks; ++i) {
      chunks_[i] = block.template Load<Chunk>(address + (i * kChunkBytes));
    }
  }
  template <typename Block>
  GPUMEMD_KERNEL_CODE void Store(Block& block, std::uint64_t address) const {
    GPUMEMD_UNROLL
    for (std::uint32_t i = 0; i < kChunks; ++i)
      block.Store(address + (i * kChunkBytes), chunks_[i]);
  }

  GPUMEMD_KERNEL_CODE std::uint32_t Get(std::uint32_t i) const {
    const std::uint32_t byte = i * kBytes;
    return (chunks_[byte / kChunkBytes].parts[byte / 4 % 4] >> (8 * (byte % 4))) & kMask;
  }
  // The value must have been zero.
  GPUMEMD_KERNEL_CODE void Set(std::uint32_t i, std::uint32_t value) {
    const std::uint32_t byte = i * kBytes;
    chunks_[byte / kChunkBytes].parts[byte / 4 % 4] |= (value & kMask) << (8 * (byte % 4));
  }

 private:
  static constexpr std::uint32_t kChunks = kSize / kChunkBytes;
  static constexpr std::uint32_t kMask = ~0U >> (32 - (8 * kBytes));

  Chunk chunks_[kChunks] = {};
};

// One thread's view of a tile whose values have `kBytes` each.
template <std::uint32_t kBytes, typename Block>
class PackedTile {
 public:
  GPUMEMD_KERNEL_CODE PackedTile(const packing::KernelCall& call, Block& block, std::uint32_t tile)
      : call_(call),
        block_(block),
        format_{kBytes, call.format.exponent_bits},
        plain_(call.plain + (tile * packing::kTileValues * kBytes)),
        body_(call.packed + (tile * call.sections.body_bytes)),
        header_(call.packed + call.sections.headers + (4 * tile)) {}

  GPUMEMD_KERNEL_CODE void Measure() {
    std::uint32_t sum = 0;
    std::uint32_t count = 0;
    EachExponent([&](std::uint32_t exponent) {
      sum += exponent;
      count += exponent != 0 ? 1 : 0;
    });
    const std::uint32_t lowest = packing::LowestBase(sum, count);
    std::uint32_t best = ~0U;
    GPUMEMD_NO_UNROLL
    for (std::uint32_t base = lowest; base < lowest + packing::kTriedWindows; ++base) {
      std::uint32_t escapes = 0;
      EachExponent(
          [&](std::uint32_t exponent) { escapes += CodeOf(exponent, base) == kEscape ? 1 : 0; });
      const std::uint32_t header = (escapes << packing::kBaseBits) | base;
      best = header < best ? header : best;
    }
    block_.Store(header_, best);
  }

  GPUMEMD_KERNEL_CODE void Pack() {
    const auto header = block_.template Load<std::uint32_t>(header_);
    std::uint32_t escape = call_.sections.escapes + (header >> packing::kBaseBits);
    GPUMEMD_NO_UNROLL
    for (std::uint32_t group = 0; group < kTileGroups; ++group) {
      Group<kBytes> values;
      values.Load(block_, plain_ + (group * values.kSize));
      Group<1> bytes[kBytes];  // The last has what goes to the bit planes.
      GPUMEMD_UNROLL
      for (std::uint32_t i = 0; i < kGroupValues; ++i) {
        const std::uint32_t exponent = format_.Exponent(values.Get(i));
        const std::uint32_t rest = format_.Rest(values.Get(i));
        const std::uint32_t code = CodeOf(exponent, header);
        if (code == kEscape && escape < call_.size) {
          block_.Store(call_.packed + escape++, static_cast<std::uint8_t>(exponent));
        }
        GPUMEMD_UNROLL
        for (std::uint32_t plane = 0; plane != kLast; ++plane) {
          bytes[plane].Set(i, rest >> (8 * plane));
        }
        bytes[kLast].Set(i, code | (rest >> (8 * kLast) << packing::kCodeBits));
      }
      GPUMEMD_UNROLL
      for (std::uint32_t plane = 0; plane != kLast; ++plane) {
        bytes[plane].Store(block_, BytePlane(plane, group));
      }
      GPUMEMD_NO_UNROLL
      for (std::uint32_t plane = 0; plane < format_.bit_planes(); ++plane) {
        std::uint32_t bits = 0;
        GPUMEMD_UNROLL
        for (std::uint32_t i = 0; i < kGroupValues; ++i) {
          bits |= ((bytes[kLast].Get(i) >> plane) & 1) << i;
        }
        block_.Store(BitPlane(plane, group), bits);
      }
    }
  }

  GPUMEMD_KERNEL_CODE void Unpack(std::uint32_t group) {
    const auto header = block_.template Load<std::uint32_t>(header_);
    std::uint32_t escape = call_.sections.escapes + (header >> packing::kBaseBits);
    GPUMEMD_NO_UNROLL
    for (std::uint32_t earlier = 0; earlier < group; ++earlier) {
      escape += block_.CountBits(Bits(0, earlier) & Bits(1, earlier) & Bits(2, earlier));
    }
    Group<1> bytes[kBytes];
    GPUMEMD_UNROLL
    for (std::uint32_t plane = 0; plane != kLast; ++plane) {
      bytes[plane].Load(block_, BytePlane(plane, group));
    }
    GPUMEMD_NO_UNROLL
    for (std::uint32_t plane = 0; plane < format_.bit_planes(); ++plane) {
      const std::uint32_t bits = Bits(plane, group);
      GPUMEMD_UNROLL
      for (std::uint32_t i = 0; i < kGroupValues; ++i)
        bytes[kLast].Set(i, (bits >> i & 1) << plane);
    }
    Group<kBytes> values;
    GPUMEMD_UNROLL
    for (std::uint32_t i = 0; i < kGroupValues; ++i) {
      const std::uint32_t code = bytes[kLast].Get(i) & kEscape;
      std::uint32_t exponent = (header + code) & packing::kBaseMask;
      if (code == kEscape && escape < call_.size) {
        exponent = block_.template Load<std::uint8_t>(call_.packed + escape++);
      }
      std::uint32_t rest = bytes[kLast].Get(i) >> packing::kCodeBits << (8 * kLast);
      GPUMEMD_UNROLL
      for (std::uint32_t plane = 0; plane != kLast; ++plane) {
        rest |= bytes[plane].Get(i) << (8 * plane);
      }
      values.Set(i, format_.Join(exponent, rest));
    }
    values.Store(block_, plain_ + (group * values.kSize));
  }

 private:
  static constexpr std::uint32_t kLast = kBytes - 1;
  static constexpr std::uint32_t kEscape = packing::kEscape;

  // Only the low byte of `base` counts.
  static GPUMEMD_KERNEL_CODE std::uint32_t CodeOf(std::uint32_t exponent, std::uint32_t base) {
    const std::uint32_t place = (exponent - base) & packing::kBaseMask;
    return place < kEscape ? place : kEscape;
  }

  template <typename Visit>
  GPUMEMD_KERNEL_CODE void EachExponent(Visit visit) {
    GPUMEMD_NO_UNROLL
    for (std::uint32_t group = 0; group < kTileGroups; ++group) {
      Group<kBytes> values;
      values.Load(block_, plain_ + (group * values.kSize));
      GPUMEMD_UNROLL
      for (std::uint32_t i = 0; i < kGroupValues; ++i) visit(format_.Exponent(values.Get(i)));
    }
  }

  GPUMEMD_KERNEL_CODE std::uint64_t BytePlane(std::uint32_t plane, std::uint32_t group) const {
    return body_ + (plane * packing::kTileValues) + (group * kGroupValues);
  }
  GPUMEMD_KERNEL_CODE std::uint64_t BitPlane(std::uint32_t plane, std::uint32_t group) const {
    return BytePlane(kLast, 0) + (plane * packing::kBitPlaneBytes) + (4 * group);
  }
  GPUMEMD_KERNEL_CODE std::uint32_t Bits(std::uint32_t plane, std::uint32_t group) {
    return block_.template Load<std::uint32_t>(BitPlane(plane, group));
  }

  const packing::KernelCall& call_;
  Block& block_;
  const packing::FloatFormat format_;
  const std::uint64_t plain_;
  const std::uint64_t body_;
  const std::uint64_t header_;
};

template <std::uint32_t kBytes, typename Block>
GPUMEMD_KERNEL_CODE void PackOrUnpack(const packing::KernelCall& call, Block& block) {
  using packing::Step;
  block.EachThread([&](std::uint32_t thread) {
    const std::uint32_t index = (block.index() * kThreads) + thread;
    const std::uint32_t per_tile = call.step == Step::kUnpack ? kTileGroups : 1;
    if (index < call.sections.tiles * per_tile) {
      PackedTile<kBytes, Block> tile(call, block, index / per_tile);
      if (call.step == Step::kMeasure) tile.Measure();
      if (call.step == Step::kPack) tile.Pack();
      if (call.step == Step::kUnpack) tile.Unpack(index % kTileGroups);
    } else if (index == call.sections.tiles * per_tile && call.step != Step::kMeasure) {
      const std::uint64_t plain =
          call.plain + (call.sections.tiles * packing::kTileValues * kBytes);
      const std::uint64_t packed = call.packed + call.sections.tail;
      const bool packs = call.step == Step::kPack;
      GPUMEMD_NO_UNROLL
      for (std::uint32_t i = 0; i < call.sections.tail_bytes; ++i) {
        block.Store((packs ? packed : plain) + i,
                    block.template Load<std::uint8_t>((packs ? plain : packed) + i));
      }
    }
  });
}

// One block, in which each thread has a run of tiles.
template <typename Block>
GPUMEMD_KERNEL_CODE void FinishHeaders(const packing::KernelCall& call, Block& block) {
  const std::uint32_t run = (call.sections.tiles + kThreads - 1) / kThreads;
  const auto each_header = [&](std::uint32_t thread, auto visit) {
    GPUMEMD_NO_UNROLL
    for (std::uint32_t tile = thread * run; tile < (thread + 1) * run && tile < call.sections.tiles;
         ++tile) {
      const std::uint64_t address = call.packed + call.sections.headers + (4 * tile);
      visit(address, block.template Load<std::uint32_t>(address));
    }
  };
  block.EachThread([&](std::uint32_t thread) {
    std::uint32_t escapes = 0;
    each_header(thread, [&](std::uint64_t, std::uint32_t header) {
      escapes += header >> packing::kBaseBits;
    });
    block.Put(4 * thread, escapes);
  });
  block.Synchronize();
  block.EachThread([&](std::uint32_t thread) {
    std::uint32_t escapes = 0;
    for (std::uint32_t earlier = 0; earlier < thread; ++earlier) {
      escapes += block.template Get<std::uint32_t>(4 * earlier);
    }
    each_header(thread, [&](std::uint64_t address, std::uint32_t header) {
      block.Store(address, (escapes << packing::kBaseBits) | (header & packing::kBaseMask));
      escapes += header >> packing::kBaseBits;
    });
  });
}

template <typename Block>
GPUMEMD_KERNEL_CODE void Compare(const packing::KernelCall& call, Block& block) {
  block.EachThread([&](std::uint32_t thread) {
    const std::uint32_t offset = ((block.index() * kThreads) + thread) * kChunkBytes;
    std::uint32_t difference = 0;
    if (offset + kChunkBytes <= call.size) {
      const auto plain = block.template Load<Chunk>(call.plain + offset);
      const auto packed = block.template Load<Chunk>(call.packed + offset);
      GPUMEMD_UNROLL
      for (std::uint32_t i = 0; i < 4; ++i) difference |= plain.parts[i] ^ packed.parts[i];
    } else {
      GPUMEMD_NO_UNROLL
      for (std::uint32_t i = offset; i < call.size; ++i) {
        difference |= block.template Load<std::uint8_t>(call.plain + i) ^
                      block.template Load<std::uint8_t>(call.packed + i);
      }
    }
    if (difference != 0) block.Store(call.flag, 1U);
  });
}

}  // namespace gpumemd::kernels
