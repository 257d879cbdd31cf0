// The packed format, by the CPU's code and by the kernels, which must agree byte for byte.

#include "server/device/cpu/packing.h"

#include <bit>

#include "server/engine/engine.h"
#include "server/tiers/gpu_packer.h"
#include "tests/support/testing.h"

namespace gpumemd::server {
namespace {

using packing::Codec;

constexpr std::array kCodecs = {Codec::kBF16, Codec::kF16, Codec::kF32, Codec::kE4M3, Codec::kE5M2};

// Values of which `outliers` in 256 have any bits, and the others an exponent near a tile's own.
ByteVector Values(Codec codec, std::size_t size, unsigned outliers, std::mt19937_64& random) {
  const packing::FloatFormat format = packing::FormatOf(codec);
  ByteVector bytes = RandomBytes(size, random());
  std::uint32_t top = 0;
  for (std::size_t i = 0; i < size / format.bytes; ++i) {
    if (i % packing::kTileValues == 0) top = random();
    if (random() % 256 < outliers) continue;
    const std::uint32_t exponent = top - std::min(std::countr_zero(random()), 5);
    const std::uint32_t value = format.Join(exponent % (1U << format.exponent_bits), random());
    std::memcpy(&bytes[i * format.bytes], &value, format.bytes);
  }
  return bytes;
}

// Each value of 8 or 16 bits, or each upper half of 32, among ordinary ones: so that all become
// codes in some tile, and escapes in another.
ByteVector EveryPattern(Codec codec, std::mt19937_64& random) {
  const std::uint32_t width = packing::FormatOf(codec).bytes;
  ByteVector bytes = Values(codec, 9 * 65536 * width, 0, random);
  const std::uint32_t half = std::min(width, 2U);
  for (std::uint32_t pattern = 0; pattern < 65536; ++pattern) {
    for (const std::size_t index : {pattern, 65536 + (8 * pattern)}) {
      std::memcpy(&bytes[((index + 1) * width) - half], &pattern, half);
    }
  }
  return bytes;
}

ByteVector Packed(Codec codec, Bytes plain) {
  ByteVector packed(packing::Measure(codec, plain));
  EXPECT_EQ(packing::Pack(codec, plain, packed), packed.size());
  return packed;
}

void EachCase(const std::function<void(Codec, const ByteVector&)>& check) {
  std::mt19937_64 random(1);
  for (const Codec codec : kCodecs) {
    SCOPED_TRACE(static_cast<int>(codec));
    check(codec, EveryPattern(codec, random));
    for (const int fill : {0, 0xff}) check(codec, Filled(5000, fill));
    for (int round = 0; round < 24; ++round) {
      const std::size_t size = 1 + (random() % (1 << (4 + (round % 14))));
      check(codec, Values(codec, size, round % 4 == 0 ? random() % 257 : random() % 12, random));
    }
  }
}

TEST(PackingTest, AnyBytesComeBackFromAnyCodec) {
  EachCase([](Codec codec, const ByteVector& plain) {
    ByteVector back(plain.size());
    ASSERT_TRUE(packing::Unpack(codec, Packed(codec, plain), back));
    EXPECT_TRUE(SameBytes(back, plain));
  });
}

TEST(PackingTest, NormalWeightsShrinkWhateverTheirScaleAndOutliers) {
  std::mt19937_64 random(1);
  for (const float scale : {1e-20F, 0.02F, 0.027F, 300.0F}) {
    std::normal_distribution<float> normal(0, scale);
    std::vector<std::uint16_t> weights(1 << 17);
    for (std::size_t i = 0; i < weights.size(); ++i) {
      weights[i] = std::bit_cast<std::uint32_t>(normal(random) * (i % 500 == 0 ? 1e4F : 1)) >> 16;
    }
    const Bytes plain = std::as_bytes(std::span(weights));
    EXPECT_LT(packing::Measure(Codec::kBF16, plain), 0.71 * static_cast<double>(plain.size()))
        << scale;
  }
}

TEST(PackingTest, ADamagedChunkIsNeverReadBeyondItsEnd) {
  std::mt19937_64 random(1);
  const ByteVector plain = Values(Codec::kBF16, 9000, 30, random);
  const ByteVector packed = Packed(Codec::kBF16, plain);
  ByteVector back(plain.size());
  for (std::size_t size = 0; size < packed.size(); size += 7) {
    const ByteVector cut(packed.begin(), packed.begin() + static_cast<std::ptrdiff_t>(size));
    EXPECT_FALSE(packing::Unpack(Codec::kBF16, cut, back)) << size;
  }
  EXPECT_FALSE(packing::Unpack(Codec::kBF16, Filled(packed.size(), 0xff), back));
}

class EnginePackingTest : public testing::Test {
 protected:
  void SetUp() override {
    engine_ =
        Must(Engine::Create(Must(OpenBackend({.cpu_bytes = kGiB})), {{.pinned_bytes = kGiB}}));
    const auto pool = Must(engine_->pools().FindPool({}, /*pinned=*/false));
    if (!pool->device().has_packing_kernels()) GTEST_SKIP() << "needs the CUDA backend";
    stream_ = Must(pool->device().CreateStream());
    blocks_ = {Allocate(pool)};
    plain_ = Allocate(Must(engine_->pools().FindPool({}, /*pinned=*/true)));
    packed_ = Allocate(plain_->arena()->pool());
    packer_ = Must(MakeGpuPacker(blocks_, pool, *engine_->staging(), kLeastScratchBytes));
    ASSERT_NE(packer_, nullptr);
  }

  static std::shared_ptr<Allocation> Allocate(const std::shared_ptr<BlockPool>& pool) {
    return Must(std::make_shared<Arena>(pool, Account())
                    ->AllocateBlock(packing::kChunkBytes, Uninterrupted));
  }

  void Copy(BlockAddress to, BlockAddress from, std::size_t size) {
    ASSERT_OK(stream_->Copy(to, from, size));
    ASSERT_OK(Await(*Must(stream_->Record())));
  }

  void Upload(const ByteVector& bytes) {
    std::ranges::copy(bytes, plain_->address().host());
    Copy(blocks_[0]->address(), plain_->address(), bytes.size());
  }

  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Stream> stream_;
  Blocks blocks_;
  std::shared_ptr<Allocation> plain_;
  std::shared_ptr<Allocation> packed_;
  std::unique_ptr<Packer> packer_;
};

TEST_F(EnginePackingTest, KernelsWriteAndReadWhatTheCpuDoes) {
  int packed_count = 0;
  EachCase([&](Codec codec, const ByteVector& plain) {
    Upload(plain);
    Chunk chunk{.size = plain.size(), .codec = codec};
    ASSERT_OK(packer_->Measure(chunk));
    ASSERT_OK(packer_->Pack(chunk, packed_->address()));
    ASSERT_OK(packer_->Finish());
    const ByteVector packed = Packed(codec, plain);
    const bool shrinks = packed.size() < plain.size();
    packed_count += shrinks ? 1 : 0;
    EXPECT_EQ(chunk.codec, shrinks ? codec : Codec::kRaw);
    EXPECT_TRUE(
        SameBytes({packed_->address().host(), chunk.packed_size}, shrinks ? packed : plain));

    ByteVector expected = Filled(plain.size() + 64, 0x5a);
    Upload(expected);
    ASSERT_OK(packer_->Unpack({&chunk, 1}, packed_->address()));
    ASSERT_OK(packer_->Finish());
    Copy(plain_->address(), blocks_[0]->address(), expected.size());
    std::ranges::copy(plain, expected.begin());
    EXPECT_TRUE(SameBytes({plain_->address().host(), expected.size()}, expected));
  });
  EXPECT_GT(packed_count, 40);
}

TEST_F(EnginePackingTest, ACopyOfMemoryThatHasChangedIsRefused) {
  std::mt19937_64 random(1);
  Upload(Values(Codec::kBF16, 9000, 0, random));
  Chunk chunk{.size = 9000, .codec = Codec::kBF16};
  ASSERT_OK(packer_->Measure(chunk));
  Upload(RandomBytes(9000));
  ASSERT_OK(packer_->Pack(chunk, packed_->address()));
  EXPECT_FAILS(kDeviceError, "differs from its memory", packer_->Finish());
}

TEST_F(EnginePackingTest, TheCheckOfACopyNoticesAnyOneByte) {
  constexpr std::uint32_t kSize = 5003;
  const BlockAddress start = blocks_[0]->address();
  for (const std::size_t changed : {0U, 15U, 4096U, kSize - 12, kSize - 1, kSize}) {
    ByteVector bytes(16388);
    bytes[changed] = std::byte{1};
    Upload(bytes);
    ASSERT_OK(stream_->RunPacking({.step = packing::Step::kCompare,
                                   .plain = start,
                                   .packed = start + 8192,
                                   .size = kSize,
                                   .flag = start + 16384}));
    Copy(plain_->address(), blocks_[0]->address() + 16384, 4);
    EXPECT_EQ(plain_->address().host()[0] != std::byte{0}, changed < kSize) << changed;
  }
}

}  // namespace
}  // namespace gpumemd::server
