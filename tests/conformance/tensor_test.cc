// Views of tensors, and copies between them. tests/plan covers the kernels.

#include <limits>
#include <numeric>

#include "tests/conformance/tensor_fixture.h"

namespace gpumemd {
namespace {

// The bytes of `layout`'s elements in `memory`, in row-major order, by a naive loop.
ByteVector Pick(const ByteVector& memory, const TensorLayout& layout) {
  const std::int64_t width = DtypeBits(layout.dtype()) / 8;
  ByteVector picked;
  for (std::int64_t n = 0; n * width < static_cast<std::int64_t>(layout.size_bytes()); ++n) {
    auto place = static_cast<std::int64_t>(layout.offset_bytes());
    std::int64_t rest = n;
    for (std::size_t axis = layout.shape().size(); axis-- > 0; rest /= layout.shape()[axis]) {
      place += rest % layout.shape()[axis] * layout.strides()[axis] * width;
    }
    picked.insert(picked.end(), memory.begin() + place, memory.begin() + place + width);
  }
  return picked;
}

TEST_F(TensorTest, SlicesAreThoseOfPython) {
  const Tensor line = Counting({6});
  const auto slice = [&](const SliceOptions& options) { return ValuesOf(line.Slice(0, options)); };
  constexpr std::int64_t kMin = std::numeric_limits<std::int64_t>::min();
  constexpr std::int64_t kMax = std::numeric_limits<std::int64_t>::max();
  EXPECT_EQ(slice({1, 4}), (Values{1, 2, 3}));
  EXPECT_EQ(slice({-2}), (Values{4, 5}));
  EXPECT_EQ(slice({-99, 99, 4}), (Values{0, 4}));
  EXPECT_EQ(slice({.step = -1}), (Values{5, 4, 3, 2, 1, 0}));
  EXPECT_EQ(slice({4, 0, -2}), (Values{4, 2}));
  EXPECT_EQ(slice({99, -99, -5}), (Values{5, 0}));
  EXPECT_EQ(slice({kMin, kMax, kMax}), Values{0});
  EXPECT_EQ(slice({kMax, kMin, kMin}), Values{5});
  EXPECT_EQ(slice({4, 2}), Values{});
  EXPECT_EQ(slice({-99, {}, -1}), Values{});
}

TEST_F(TensorTest, ViewsShareMemoryAndCopiesDoNot) {
  const Tensor matrix = Counting({2, 3});
  const Tensor transposed = Must(matrix.Permute({-1, 0}));
  const Tensor packed = Must(transposed.Contiguous());
  EXPECT_EQ(Must(matrix.Contiguous()).buffer.handle(), matrix.buffer.handle());
  EXPECT_TRUE(packed.layout.contiguous());
  EXPECT_EQ(ValuesOf(Must(matrix.Select(0, 1)).Select(0, -1)), Values{5});

  ASSERT_OK(Must(transposed.Select(0, 1)).CopyFrom(Counting({2}, "cpu:1")));
  EXPECT_EQ(ValuesOf(matrix), (Values{0, 0, 2, 3, 1, 5}));
  EXPECT_EQ(ValuesOf(packed), (Values{0, 3, 1, 4, 2, 5}));
}

TEST_F(TensorTest, APublishedTensorCanBeClonedToWriteTo) {
  ASSERT_OK(client().Publish("x", {{"w", Counting({2, 2})}}));
  const Tensor shared = Must(Must(client().Open("x")).Find("w"));
  const Tensor own = Must(shared.Clone());
  EXPECT_FAILS(kReadOnly, "", Must(shared.Permute({1, 0})).CopyFrom(own));
  ASSERT_OK(Must(own.Select(1, 1)).Upload(Filled(8, 0)));
  EXPECT_EQ(ValuesOf(own), (Values{0, 0, 2, 0}));
  EXPECT_EQ(ValuesOf(shared), (Values{0, 1, 2, 3}));
  EXPECT_OK(client().Unpublish("x"));
}

TEST_F(TensorTest, MistakesAreNamed) {
  const Tensor matrix = Counting({2, 2});
  EXPECT_FAILS(kInvalidArgument, "rank 2 has no axis -3", matrix.Slice(-3, {}));
  EXPECT_FAILS(kInvalidArgument, "zero", matrix.Slice(0, {.step = 0}));
  EXPECT_FAILS(kOutOfRange, "index 2", matrix.Select(1, 2));
  EXPECT_FAILS(kInvalidArgument, "found [0, -2]", matrix.Permute({0, -2}));
  EXPECT_FAILS(kInvalidArgument, "found [0, 1, 1]", matrix.Permute({0, 1, 1}));
  EXPECT_FAILS(kInvalidArgument, "I32 [2, 2], found I32 [4]", matrix.CopyFrom(Counting({4})));
  EXPECT_FAILS(kInvalidArgument, "overlap", matrix.CopyFrom(Must(matrix.Permute({1, 0}))));
  EXPECT_FAILS(kInvalidArgument, "expected 16 bytes, found 15", matrix.Upload(Filled(15, 0)));
  EXPECT_FAILS(kOutOfRange, "exceeds", Tensor{Allocate(15), matrix.layout}.Download());
  EXPECT_FAILS(kInvalidArgument, "one device", matrix.Shard(0, {}));
  EXPECT_FAILS(kUnknownDevice, "cuda:9", matrix.Shard(0, {"cpu", "cuda:9"}));
  EXPECT_FAILS(kInvalidArgument, "shard 1 is I32 [2, 3]",
               ShardedTensor::FromShards({matrix, Counting({2, 3})}, 0));
  EXPECT_EQ(ValuesOf(matrix), (Values{0, 1, 2, 3}));
}

TEST_F(TensorTest, PackedTypesAreCutAtWholeBytesOnly) {
  const ByteVector data = RandomBytes(12);
  const Tensor nibbles{Must(client().Upload(data)), Must(TensorLayout::Make(Dtype::kF4, {4, 6}))};
  const Tensor row = Must(nibbles.Select(0, 2));
  EXPECT_TRUE(SameBytes(Must(Must(row.Clone()).Download()), std::span(data).subspan(6, 3)));
  EXPECT_TRUE(Holds(Must(Must(nibbles.Shard(0, Devices(2))).Gather()).buffer, data));
  EXPECT_FAILS(kInvalidArgument, "inside a byte", row.Slice(0, {1, 3}));
  EXPECT_FAILS(kInvalidArgument, "contiguous", nibbles.Permute({1, 0}));
}

TEST_F(TensorTest, RandomViewsReadAndWriteOnlyTheirOwnElements) {
  std::mt19937 random(1);
  const auto pick = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const std::vector dtypes = {Dtype::kU8, Dtype::kF16, Dtype::kF32, Dtype::kI64, Dtype::kC128};
  const std::vector<std::string> devices = Devices(5);
  for (int round = 0; round < 100; ++round) {
    SCOPED_TRACE(round);
    Shape shape(pick(0, 4));
    for (std::int64_t& extent : shape) extent = pick(1, 7);
    const TensorLayout layout =
        Must(TensorLayout::Make(dtypes[pick(0, 4)], shape, {}, pick(0, 17)));
    const ByteVector memory = RandomBytes(layout.end_byte() + 16, round);
    Tensor view{Must(client().Upload(memory, {devices[pick(0, 4)]})), layout};
    std::vector<int> axes(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
    std::ranges::shuffle(axes, random);
    view = Must(view.Permute(axes));
    for (const int axis : axes) {
      view = Must(
          view.Slice(axis, {.start = pick(0, 1) == 0 ? std::nullopt : std::optional(pick(-2, 1)),
                            .step = pick(1, 2) * (pick(0, 1) == 0 ? 1 : -1)}));
    }

    const ByteVector expected = Pick(memory, view.layout);
    ASSERT_TRUE(SameBytes(Must(view.Download()), expected));
    ASSERT_TRUE(Holds(Must(view.Clone(devices[pick(0, 4)])).buffer, expected));
    const ByteVector next = RandomBytes(expected.size(), round + 1000);
    ASSERT_OK(view.Upload(next));
    ASSERT_TRUE(SameBytes(Pick(Must(view.buffer.Download()), view.layout), next));
    ASSERT_OK(view.Upload(expected));
    ASSERT_TRUE(Holds(view.buffer, memory));
  }
}

TEST_F(TensorTest, ASliceDownloadsOnlyItsOwnBytes) {
  const Client remote = ConnectTcp();
  const Tensor matrix = Must(Tensor::Allocate(remote, Dtype::kI32, {1000, 1000}));
  EXPECT_EQ(ValuesOf(matrix.Select(1, 7)), Values(1000));
  EXPECT_EQ(usage().tenants.at("default").transferred_bytes.at("download"), 4000);
}

TEST_F(TensorTest, ALargeViewPassesThroughBoundedScratch) {
  if (fake()) GTEST_SKIP() << "the fake driver is too slow at this size";
  // Each of its two slabs is larger than the scratch memory.
  constexpr std::int64_t kRows = 65;
  const ByteVector row = RandomBytes(kMiB + 1);
  const Tensor repeated{Must(Connect({.shared_memory = false}).Upload(row)),
                        Must(TensorLayout::Make(Dtype::kU8, {2, kRows, kMiB}, {1, 0, 1}))};
  ByteVector out(repeated.layout.size_bytes());
  std::uint64_t done = 0;
  ASSERT_OK(repeated.Download(out, [&](std::uint64_t so_far, std::uint64_t) {
    EXPECT_EQ(usage().staging_bytes, 64 * kMiB);
    done = so_far;
  }));
  EXPECT_EQ(done, out.size());
  for (std::int64_t i = 0; i < 2 * kRows; ++i) {
    ASSERT_TRUE(
        SameBytes(std::span(out).subspan(i * kMiB, kMiB), std::span(row).subspan(i / kRows, kMiB)));
  }
  EXPECT_TRUE(Eventually([&] { return usage().staging_bytes == 0; }));
}

TEST_F(TensorTest, ShardsAreBlocksOnTheirDevicesWhateverTheExtents) {
  for (const Shape& shape : {Shape{8, 12}, Shape{7, 10}, Shape{2, 5}, Shape{0, 3}}) {
    const Tensor whole = Must(Counting(shape).Slice(1, {.step = -1}));
    const std::vector<std::string> devices = Devices(4);
    ShardedTensor sharded = Must(whole.Shard(-1, devices));
    for (const auto& [axis, count] : {std::pair(0, 3), std::pair(0, 4), std::pair(1, 4)}) {
      SCOPED_TRACE(fmt::format("{} rows, axis {}, {} shards", shape[0], axis, count));
      sharded = Must(sharded.Reshard(axis, Devices(count)));
      const std::int64_t block = (shape[axis] + count - 1) / count;
      for (int i = 0; i < count; ++i) {
        const Tensor& shard = sharded.shards().at(i);
        EXPECT_EQ(shard.buffer.device(), devices[i]);
        EXPECT_TRUE(shard.layout.contiguous());
        EXPECT_EQ(ValuesOf(shard), ValuesOf(whole.Slice(axis, {i * block, (i + 1) * block})));
      }
      EXPECT_EQ(ValuesOf(sharded.Gather("cpu:1")), ValuesOf(whole));
    }
  }
}

TEST_F(TensorTest, ShardsOfAnySizesCanBeJoinedAndFilled) {
  const auto joined =
      Must(ShardedTensor::FromShards({Counting({2, 1}), Counting({2, 2}, "cpu:1")}, 1));
  EXPECT_EQ(joined.shape(), (Shape{2, 3}));
  EXPECT_EQ(ValuesOf(joined.Gather()), (Values{0, 0, 1, 1, 2, 3}));
  ASSERT_OK(joined.CopyFrom(Must(Counting({2, 3}).Shard(0, Devices(2)))));
  EXPECT_EQ(ValuesOf(joined.shards()[1]), (Values{1, 2, 4, 5}));
}

}  // namespace
}  // namespace gpumemd
