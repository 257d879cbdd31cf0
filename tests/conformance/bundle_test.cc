#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

TEST_F(BundleTest, OutlivesItsMakerWithLayoutsAndMetadata) {
  const ByteVector data = RandomBytes(96);
  const TensorLayout transposed = Must(TensorLayout::Make(Dtype::kF32, {4, 5}, {1, 4}, 16));
  {
    const Client maker = ConnectTcp();
    const Buffer buffer = Must(maker.Upload(data));
    ASSERT_OK(maker.Publish("model", {{"all", Tensor::Bytes(buffer)}, {"w", {buffer, transposed}}},
                            {.metadata = {{"format", "pt"}}}));
  }
  const Bundle bundle = Must(client().Open("model"));
  const Tensor w = Must(bundle.Find("w"));
  EXPECT_EQ(w.layout, transposed);
  EXPECT_EQ(w.buffer.handle(), Must(bundle.Find("all")).buffer.handle());
  EXPECT_TRUE(Holds(w.buffer, data));
  EXPECT_EQ(bundle.metadata().at("format"), "pt");
  EXPECT_EQ(bundle.info().resident_bytes.at(w.buffer.device()), 96);
  EXPECT_FAILS(kReadOnly, "published", w.buffer.Memset(0));
  EXPECT_FAILS(kUnknownBundle, "\"other\"", client().Open("other"));
}

TEST_F(BundleTest, SealsEveryHandleAndWaitsForTheirWrites) {
  const Buffer buffer = Allocate(4096);
  const Client other = Connect();
  const Buffer theirs = Must(other.Retain(buffer.handle()));
  Delay(other);
  ASSERT_OK(theirs.Memset(4));
  ASSERT_OK(Publish("x", buffer));
  EXPECT_TRUE(Holds(Open("x"), Filled(4096, 4)));
  EXPECT_FAILS(kReadOnly, "published", theirs.Memset(5));
  EXPECT_FAILS(kReadOnly, "published", buffer.Upload(Filled(1, 5)));
  EXPECT_FAILS(kReadOnly, "published", buffer.CopyFrom(Allocate(1)));
}

TEST_F(BundleTest, HoldersKeepTheirVersion) {
  const BundleInfo first = Must(Publish("x", Must(client().Upload(Filled(8, 1)))));
  const Buffer old = Open("x");
  const BundleInfo second = Must(Publish("x", Must(client().Upload(Filled(8, 2)))));
  EXPECT_GT(second.version, first.version);
  EXPECT_TRUE(Holds(Open("x"), Filled(8, 2)));
  ASSERT_OK(client().Unpublish("x"));
  EXPECT_TRUE(Holds(old, Filled(8, 1)));
  EXPECT_EQ(usage().used_bytes, 8);
  EXPECT_FAILS(kUnknownBundle, "x", client().Unpublish("x"));
}

TEST_F(BundleTest, AnExpectedVersionGuardsPublishAndUnpublish) {
  const std::uint64_t version =
      Must(Publish("x", Allocate(8), {.expected_version = kAbsent})).version;
  const Buffer next = Allocate(8);
  EXPECT_FAILS(kVersionMismatch, "expected no version",
               Publish("x", next, {.expected_version = kAbsent}));
  EXPECT_FAILS(kVersionMismatch, std::to_string(version), client().Unpublish("x", {version + 1}));
  EXPECT_OK(next.Memset(1));
  EXPECT_OK(Publish("x", next, {.expected_version = version}));
}

TEST_F(BundleTest, AFailedPublishUnsealsWhatItHadSealed) {
  const Buffer first = Allocate(8);
  const Buffer mapped = Allocate(8, {"cpu"});
  const Mapping writer = Must(mapped.Map({.writable = true}));
  const Tensors tensors = {{"a", Tensor::Bytes(first)}, {"b", Tensor::Bytes(mapped)}};
  EXPECT_FAILS(kBusy, "tensor \"b\"", client().Publish("x", tensors));
  EXPECT_OK(first.Memset(1));
  EXPECT_TRUE(Must(client().List()).empty());
  EXPECT_OK(client().Publish("x", tensors, {.copy = true}));
}

TEST_F(BundleTest, ACopyIsPackedKeepsAliasesAndLeavesTheOriginalWritable) {
  const ByteVector data = RandomBytes(kMiB);
  const Buffer buffer = Must(client().Upload(data));
  const Buffer view = Must(buffer.View({.offset = 1000, .size = 100, .read_only = true}));
  const auto layout = [](std::int64_t size, std::int64_t stride, std::uint64_t offset) {
    return Must(TensorLayout::Make(Dtype::kU8, {size}, {stride}, offset));
  };
  EXPECT_FAILS(kReadOnly, "copy", Publish("x", view));
  ASSERT_OK(client().Publish("x",
                             {{"view", Tensor::Bytes(view)},
                              {"reversed", {buffer, layout(100, -1, 1149)}},
                              {"far", {buffer, layout(10, 1, 900'000)}}},
                             {.copy = true}));
  ASSERT_OK(buffer.Memset(0));

  const Bundle bundle = Must(client().Open("x"));
  const ByteVector packed = Must(Must(bundle.Find("view")).buffer.Download());
  const auto offset = [&](const char* name) {
    return Must(bundle.Find(name)).layout.offset_bytes();
  };
  EXPECT_EQ(packed.size(), 266);
  EXPECT_EQ(offset("reversed") - offset("view"), 149);
  EXPECT_TRUE(SameBytes(std::span(packed).subspan(offset("view"), 150),
                        std::span(data).subspan(1000, 150)));
  EXPECT_TRUE(SameBytes(std::span(packed).subspan(offset("far"), 10),
                        std::span(data).subspan(900'000, 10)));
}

TEST_F(BundleTest, ACopyHoldsOtherLeasesWritesAndKeepsElementsAligned) {
  const Buffer buffer = Allocate(64);
  const Client other = Connect();
  Delay(other);
  ASSERT_OK(Must(other.Retain(buffer.handle())).Memset(7));
  ASSERT_OK(
      client().Publish("x",
                       {{"odd", {buffer, Must(TensorLayout::Make(Dtype::kU8, {8}, {}, 1))}},
                        {"data", {buffer, Must(TensorLayout::Make(Dtype::kF32, {2}, {}, 4))}}},
                       {.copy = true}));
  const Tensor copy = Must(Must(client().Open("x")).Find("data"));
  EXPECT_EQ(copy.layout.offset_bytes() % 4, 0);
  EXPECT_TRUE(SameBytes(Must(copy.buffer.Download({copy.layout.offset_bytes()})), Filled(8, 7)));
}

TEST_F(BundleTest, CopiesShareABlockWithEachOtherUnlessDedicated) {
  const Buffer buffer = Allocate(8);
  ASSERT_OK(Publish("first", buffer, {.copy = true}));
  ASSERT_OK(Publish("second", buffer, {.copy = true}));
  EXPECT_EQ(usage().reserved_bytes, 4 * kMiB);
  ASSERT_OK(Publish("own", buffer, {.copy = true, .dedicated = true}));
  EXPECT_EQ(usage().reserved_bytes, 6 * kMiB);
}

TEST_F(BundleTest, BadManifestsAreRefusedByName) {
  const Buffer buffer = Allocate(15);
  EXPECT_FAILS(
      kOutOfRange, "tensor \"w\"",
      client().Publish("x", {{"w", {buffer, Must(TensorLayout::Make(Dtype::kF32, {4}))}}}));
  EXPECT_FAILS(kInvalidArgument, "1 to 1024 bytes", Publish("", buffer));
  EXPECT_FAILS(kInvalidArgument, "control", Publish("a\nb", buffer));
  EXPECT_FAILS(kInvalidArgument, "UTF-8", Publish("\xff", buffer));
  EXPECT_OK(buffer.Memset(1));
}

TEST_F(BundleTest, LongManifestsAreStreamedAndLongListsPaged) {
  const Tensor tensor = Tensor::Bytes(Allocate(1));
  Tensors tensors;
  for (int i = 0; i < 50'000; ++i) tensors.emplace(fmt::format("layers.{}.weight", i), tensor);
  ASSERT_OK(client().Publish("many", tensors));
  EXPECT_EQ(Must(client().Open("many")).tensors().size(), tensors.size());

  for (int i = 0; i < 1001; ++i) ASSERT_OK(client().Publish(fmt::format("set/{:04}", i), {}));
  const auto listed = Must(client().List("set/"));
  ASSERT_EQ(listed.size(), 1001);
  EXPECT_EQ(listed.back().name, "set/1000");
}

}  // namespace
}  // namespace gpumemd
