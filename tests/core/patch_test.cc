// Hashes and patches of chunks, by the CPU's code and by the kernels, which must agree byte for
// byte.

#include "server/device/cpu/patch.h"

#include "server/engine/engine.h"
#include "server/peers/plain_chunk.h"
#include "tests/support/testing.h"

namespace gpumemd::server {
namespace {

PlainChunk ChunkOf(ByteVector& bytes) {
  const auto block = std::make_shared<BorrowedBlock>(bytes);
  return {.address = {block.get()}, .size = bytes.size(), .owner = block};
}

Bytes BytesOf(const std::string& patch) { return std::as_bytes(std::span(patch)); }

// Around the sizes of a tile and a leaf, with few changes and with more than a tile's entries hold.
void EachChange(absl::FunctionRef<void(ByteVector before, ByteVector after)> check) {
  std::mt19937_64 random(1);
  for (const std::size_t size : {1, 2047, 2048, 4096, 4097, 6150, 600'001}) {
    for (const std::size_t changes : {0UL, 1UL, size / 200, size / 3, 2 * size}) {
      SCOPED_TRACE(fmt::format("{} changes in {} bytes", changes, size));
      const ByteVector before = RandomBytes(size, random());
      ByteVector after = before;
      for (std::size_t i = 0; i < changes; ++i) after[random() % size] ^= std::byte{0x41};
      check(before, after);
    }
  }
}

TEST(PatchTest, TurnsTheEarlierChunkIntoTheLater) {
  EachChange([](ByteVector before, const ByteVector& after) {
    const std::string made = patch::Make(before, after, SIZE_MAX).value();
    ASSERT_TRUE(patch::IsWellFormed(BytesOf(made), after.size()));
    EXPECT_FALSE(patch::IsWellFormed(BytesOf(made).first(made.size() - 1), after.size()));
    EXPECT_EQ(patch::Make(before, after, made.size() - 1), std::nullopt);
    patch::Apply(BytesOf(made), before);
    EXPECT_TRUE(SameBytes(before, after));
  });
}

TEST(PatchTest, HasTheBytesThatTheProtocolSpecifies) {
  ByteVector after(4097);
  after[2048 + 6] = std::byte{0xAB};
  after[4096] = std::byte{0xCD};
  EXPECT_EQ(patch::Make(ByteVector(4097), after, SIZE_MAX), std::string("\0\0\0\0"
                                                                        "\4\0\0\0"
                                                                        "\xAB\0\3\0"
                                                                        "\xCD",
                                                                        13));
  // From the xxhash package for Python.
  EXPECT_EQ(Must(ChunkOf(after).Hash()), (ChunkHash{0xC327203101FABB46, 0x7AAD709FF23D0DA7}));
}

class EnginePatchTest : public testing::Test {
 protected:
  void SetUp() override {
    engine_ =
        Must(Engine::Create(Must(OpenBackend({.cpu_bytes = kGiB})), {{.pinned_bytes = kGiB}}));
    pool_ = Must(engine_->pools().FindPool({}, /*pinned=*/false));
    if (!pool_->device().has_packing_kernels()) GTEST_SKIP() << "needs the CUDA backend";
  }

  PlainChunk OnGpu(ByteVector bytes) {
    const auto memory =
        Must(std::make_shared<Arena>(pool_, Account())->AllocateBlock(kBlockBytes, Uninterrupted));
    PlainChunk chunk{memory->address(), bytes.size(), pool_, engine_->staging().get(), memory};
    EXPECT_OK(chunk.CopyFrom(ChunkOf(bytes)));
    return chunk;
  }

  static void ExpectTheGpuToDoAsTheCpu(ByteVector before, ByteVector after,
                                       const PlainChunk& earlier, const PlainChunk& later) {
    EXPECT_EQ(Must(later.Hash()), Must(ChunkOf(after).Hash()));
    const std::string made = patch::Make(before, after, SIZE_MAX).value();
    EXPECT_TRUE(Must(later.PatchFrom(earlier, made.size())) == made);
    EXPECT_EQ(Must(later.PatchFrom(earlier, made.size() - 1)), std::nullopt);
    ASSERT_OK(earlier.Apply(BytesOf(made)));
    ASSERT_OK(ChunkOf(before).CopyFrom(earlier));
    EXPECT_TRUE(SameBytes(before, after));
  }

  std::unique_ptr<Engine> engine_;
  std::shared_ptr<BlockPool> pool_;
};

TEST_F(EnginePatchTest, KernelsHashAndPatchAsTheCpuDoes) {
  EachChange([this](const ByteVector& before, const ByteVector& after) {
    ExpectTheGpuToDoAsTheCpu(before, after, OnGpu(before), OnGpu(after));
  });
}

TEST_F(EnginePatchTest, TheCpuStandsInForAGpuWithoutRoom) {
  pool_ = nullptr;
  engine_ = nullptr;
  engine_ = Must(Engine::Create(Must(OpenBackend({.cpu_bytes = kGiB})), {{2 * kBlockBytes, kGiB}}));
  pool_ = Must(engine_->pools().FindPool({}, /*pinned=*/false));
  const ByteVector before = RandomBytes(100'001);
  ByteVector after = before;
  after[5000] ^= std::byte{1};
  ExpectTheGpuToDoAsTheCpu(before, after, OnGpu(before), OnGpu(after));
}

}  // namespace
}  // namespace gpumemd::server
