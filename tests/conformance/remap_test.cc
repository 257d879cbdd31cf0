// Mappings of whole bundles, putting them to sleep, and moving bundles between devices.

#include <sys/resource.h>

#include <future>

#include "absl/cleanup/cleanup.h"
#include "tests/conformance/fixture.h"
#include "tests/conformance/mapped_reader.h"

namespace gpumemd {
namespace {

constexpr std::size_t kBytes = 4096;

// The parameter is the bundle's device.
class RemapTest : public BundleTest, public testing::WithParamInterface<std::string> {
 protected:
  static std::string device() { return GetParam() == "default" ? "" : GetParam(); }

  void SetUp() override {
    if (vulkan() && device().empty()) GTEST_SKIP() << "a Vulkan device cannot be mapped";
    BundleTest::SetUp();
  }

  static Tensor View(const Buffer& buffer, std::vector<std::int64_t> shape,
                     std::vector<std::int64_t> strides = {}, std::uint64_t offset = 0) {
    return {buffer,
            Must(TensorLayout::Make(Dtype::kF32, std::move(shape), std::move(strides), offset))};
  }
  Buffer Random(int seed, const std::string& where = device()) const {
    return Must(client().Upload(RandomBytes(kBytes, seed), {.device = where, .dedicated = true}));
  }
  // In two blocks, with aliases and an empty tensor.
  Tensors Model(int seed) const {
    const Buffer weights = Random(seed);
    return {{"bias", Tensor::Bytes(Random(seed + 100))},
            {"empty", View(weights, {0, 3})},
            {"tail", View(weights, {4, 8}, {1, 4}, 512)},
            {"tied", View(weights, {32, 32})},
            {"w", View(weights, {32, 32})}};
  }
  Bundle Published(const Tensors& tensors, const PublishOptions& options = {}) const {
    Must(client().Publish("x", tensors, options));
    return Must(client().Open("x"));
  }

  testing::AssertionResult Shows(const BundleMapping& mapping, int seed) {
    const testing::AssertionResult weights =
        SameBytes(reader_.Read(Must(mapping.Find("w")), kBytes), RandomBytes(kBytes, seed));
    if (!weights) return weights;
    return SameBytes(reader_.Read(Must(mapping.Find("bias")), kBytes),
                     RandomBytes(kBytes, seed + 100));
  }

  MappedReader reader_;
};

INSTANTIATE_TEST_SUITE_P(, RemapTest, testing::Values("default", "cpu"),
                         [](const auto& info) { return info.param; });

TEST_P(RemapTest, AMappingKeepsAliasesAndOutlivesItsBundleAndClient) {
  const std::uint64_t version = Published(Model(1)).info().version;
  const Client worker = Connect();
  const BundleMapping mapping = Must(Must(worker.Open("x")).Map());
  ASSERT_OK(worker.Close());
  ASSERT_OK(client().Unpublish("x"));

  EXPECT_TRUE(Shows(mapping, 1));
  EXPECT_EQ(mapping.version(), version);
  const MappedTensors& tensors = mapping.tensors();
  EXPECT_EQ(tensors.at("tied").data, tensors.at("w").data);
  EXPECT_EQ(tensors.at("tail").data, tensors.at("w").data + 512);
  EXPECT_EQ(tensors.at("tail").strides, (std::vector<std::int64_t>{1, 4}));
  EXPECT_EQ(tensors.at("empty").data, nullptr);
  EXPECT_EQ(tensors.at("w").cuda_device.has_value(),
            device().empty() && client().info().backend == "cuda");
  EXPECT_FAILS(kInvalidArgument, "\"other\"", mapping.Find("other"));
}

TEST_P(RemapTest, UnmappedItHoldsNoMemoryAndANewVersionTakesItsAddresses) {
  const BundleMapping mapping = Must(Published(Model(1)).Map());
  const MappedTensor before = Must(mapping.Find("w"));
  ASSERT_OK(mapping.Unmap());
  ASSERT_OK(mapping.Unmap());
  EXPECT_FALSE(mapping.version());
  ASSERT_OK(client().Unpublish("x"));
  EXPECT_TRUE(Eventually([&] { return usage().reserved_bytes == 0; }));

  // Were the addresses free, this would be likely to get them.
  const BundleMapping other = Must(Published(Model(2)).Map());
  const Bundle next = Published(Model(3));
  ASSERT_OK(mapping.Remap(Must(Connect().Open("x"))));
  EXPECT_EQ(mapping.version(), next.info().version);
  EXPECT_TRUE(SameBytes(reader_.Read(before, kBytes), RandomBytes(kBytes, 3)));
  EXPECT_TRUE(Shows(mapping, 3));
  EXPECT_TRUE(Shows(other, 2));
}

TEST_P(RemapTest, RemappingInPlaceLetsGoOfTheOldVersion) {
  const PublishOptions packed{.copy = true};
  const auto version = [&](int seed) {
    const Buffer weights = Random(seed);
    return Published({{"w", Tensor::Bytes(weights)}, {"alias", Tensor::Bytes(weights)}}, packed);
  };
  const BundleMapping mapping = Must(version(0).Map());
  for (int seed = 1; seed < 5; ++seed) {
    ASSERT_OK(mapping.Remap(version(seed)));
    EXPECT_TRUE(
        SameBytes(reader_.Read(Must(mapping.Find("w")), kBytes), RandomBytes(kBytes, seed)));
    EXPECT_EQ(usage().used_bytes, kBytes);
  }
}

TEST_P(RemapTest, AnotherLayoutIsRefusedByItsFirstDifferenceAndChangesNothing) {
  const BundleMapping mapping = Must(Published(Model(1)).Map());
  const std::optional<std::uint64_t> version = mapping.version();
  const auto remap_with = [&](const std::string& name, const auto& change) {
    Tensors tensors = Model(2);
    const Buffer weights = tensors.at("w").buffer;
    tensors.erase(name);
    if (const std::optional<Tensor> tensor = change(weights)) tensors.emplace(name, *tensor);
    return mapping.Remap(Published(tensors));
  };
  const auto nothing = [](const Buffer&) { return std::nullopt; };
  EXPECT_FAILS(kLayoutMismatch, "\"bias\" is missing", remap_with("bias", nothing));
  EXPECT_FAILS(kLayoutMismatch, "\"w\" is missing", remap_with("w", nothing));
  EXPECT_FAILS(kLayoutMismatch, "\"extra\" is not in the mapping",
               remap_with("extra", Tensor::Bytes));
  EXPECT_FAILS(kLayoutMismatch, "\"w\" is U8, not F32", remap_with("w", Tensor::Bytes));
  EXPECT_FAILS(kLayoutMismatch, "\"w\" has shape [16, 64], not [32, 32]",
               remap_with("w", [](const Buffer& w) { return View(w, {16, 64}); }));
  EXPECT_FAILS(kLayoutMismatch, "\"w\" has strides [1, 32], not [32, 1]",
               remap_with("w", [](const Buffer& w) { return View(w, {32, 32}, {1, 32}); }));
  EXPECT_FAILS(kLayoutMismatch, "\"tail\" is at byte 256",
               remap_with("tail", [](const Buffer& w) { return View(w, {4, 8}, {1, 4}, 256); }));
  EXPECT_FAILS(kLayoutMismatch, "\"tied\" is at byte 0",
               remap_with("tied", [&](const Buffer&) { return View(Random(2), {32, 32}); }));
  EXPECT_FAILS(kLayoutMismatch, "\"bias\" is on cpu:1", remap_with("bias", [&](const Buffer&) {
                 return Tensor::Bytes(Random(2, "cpu:1"));
               }));
  EXPECT_EQ(mapping.version(), version);
  EXPECT_TRUE(Shows(mapping, 1));
  ASSERT_OK(client().Unpublish("x"));
  EXPECT_EQ(usage().used_bytes, 2 * kBytes);
}

TEST_P(RemapTest, SleepFreesTheDeviceAndWakingRestoresTheAddresses) {
  const Bundle bundle = Published(Model(1));
  const std::string home = Must(bundle.Find("w")).buffer.device();
  const BundleMapping mapping = Must(bundle.Map());
  EXPECT_FAILS(kBusy, "map", client().Move("x", "cpu:1"));
  ASSERT_OK(mapping.Unmap());

  const BundleInfo asleep = Must(client().Move("x", "cpu:1", {bundle.info().version}));
  EXPECT_TRUE(asleep.moved);
  EXPECT_EQ(asleep.resident_bytes, (std::map<std::string, std::uint64_t>{{"cpu:1", 2 * kBytes}}));
  EXPECT_TRUE(Eventually([&] {
    const DeviceUsage left = usage().devices.at(home);
    return left.reserved_bytes + left.cached_bytes == 0;
  }));
  EXPECT_FAILS(kLayoutMismatch, "is on cpu:1, not " + home, mapping.Remap(bundle));

  EXPECT_FALSE(Must(client().Move("x")).moved);
  ASSERT_OK(mapping.Remap(bundle));
  EXPECT_TRUE(Shows(mapping, 1));
  EXPECT_FAILS(kVersionMismatch, "", client().Move("x", "cpu:1", {kAbsent}));
}

TEST_P(RemapTest, BuffersFollowAMoveThatTheyWereNotToldOf) {
  const ByteVector data = RandomBytes(kMiB);
  ASSERT_OK(Publish("x", Must(client().Upload(data, {device()}))));
  const std::vector stale = {Open("x"), Open("x"), Open("x"), Open("x"), Open("x")};
  const std::string home = stale[0].device();
  const Stream stream = Must(client().CreateStream(home));
  ASSERT_OK(Connect().Move("x", "cpu:1"));

  EXPECT_TRUE(SameBytes(Must(stale[0].Download({.stream = &stream})), data));
  EXPECT_EQ(Must(stale[1].To(home)).device(), home);
  EXPECT_EQ(stale[1].device(), "cpu:1");
  EXPECT_FALSE(Must(stale[2].Map()).cuda_device());
  EXPECT_EQ(Must(Tensor::Bytes(stale[3]).Clone()).buffer.device(), "cpu:1");
  const Tensor reversed = Tensor::Bytes(Allocate(kMiB));
  ASSERT_OK(reversed.CopyFrom(Must(Tensor::Bytes(stale[4]).Slice(0, {.step = -1}))));
  EXPECT_TRUE(Holds(reversed.buffer, ByteVector(data.rbegin(), data.rend())));
}

TEST_P(RemapTest, HoldersAreNamedUntilTheyUnmap) {
  ASSERT_OK(client().Publish("x", Model(1)));
  const Client worker = Connect({.label = "worker"});
  const BundleMapping mapping = Must(Must(worker.Open("x")).Map());
  const BundleDescription held = Must(client().DescribeBundle("x"));
  ASSERT_EQ(held.holders.size(), 1);
  EXPECT_EQ(held.holders[0].label, "worker");
  EXPECT_EQ(held.holders[0].mapped_bytes, held.bundle.resident_bytes);
  ASSERT_OK(mapping.Unmap());
  EXPECT_EQ(Must(client().DescribeBundle("x")).bundle.holder_count, 0);
  EXPECT_FAILS(kUnknownBundle, "\"y\"", client().DescribeBundle("y"));
}

TEST_P(RemapTest, AForkedChildCannotUnmapItsParentsBundle) {
  std::optional mapping = Must(Published(Model(1)).Map());
  EXPECT_TRUE(TrueInForkedChild([&] {
    const bool refused = ReasonOf(mapping->Unmap()) == Reason::kForked;
    mapping.reset();
    return refused;
  }));
  EXPECT_TRUE(Shows(*mapping, 1));
}

using MoveTest = BundleTest;

TEST_F(MoveTest, AMoveOutlastsTheClientsTimeoutButCanBeStopped) {
  using namespace std::chrono_literals;
  ASSERT_OK(Publish("x", Allocate(8)));
  ASSERT_OK(Publish("y", Allocate(8)));
  const Client mover = Connect({.timeout = 500ms});
  std::stop_source stop;
  PauseDaemon();
  auto patient = std::async(std::launch::async, [&] { return mover.Move("x", "cpu:1"); });
  auto stopped = std::async(std::launch::async,
                            [&] { return mover.Move("y", "cpu:1", {.stop = stop.get_token()}); });
  EXPECT_EQ(patient.wait_for(700ms), std::future_status::timeout);
  stop.request_stop();
  EXPECT_FAILS(kCancelled, "", stopped.get());
  ResumeDaemon();
  EXPECT_TRUE(Must(patient.get()).moved);
}

using ManyTensorsTest = BundleTest;

TEST_F(ManyTensorsTest, TwoHundredThousandMapWithFewDescriptorsAndNoPadding) {
  rlimit usual{};
  ::getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit low{1024, usual.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &low), 0);
  const absl::Cleanup restore = [&usual] { ::setrlimit(RLIMIT_NOFILE, &usual); };

  // In more buffers than one Export takes.
  constexpr int kTensors = 200'000;
  constexpr int kBuffers = 20'000;
  constexpr int kPerBatch = 1000;
  Tensors tensors;
  for (int first = 0; first < kBuffers; first += kPerBatch) {
    Batch batch;
    for (int i = 0; i < kPerBatch; ++i) batch.Allocate(kTensors / kBuffers, {mappable_device()});
    const BatchResult made = client().Run(batch);
    for (std::size_t i = 0; i < kPerBatch; ++i) {
      const Tensor row = Tensor::Bytes(Must(made.Get(Planned<Buffer>{i})));
      for (int j = 0; j < kTensors / kBuffers; ++j) {
        tensors.emplace(fmt::format("t{:06}", tensors.size()), Must(row.Select(0, j)));
      }
    }
  }
  ASSERT_OK(tensors.rbegin()->second.Upload(Filled(1, 7)));
  const Bundle bundle = Must(client().OpenOrBuild("x", [&] { return std::move(tensors); }));

  const BundleMapping mapping = Must(bundle.Map());
  ASSERT_OK(mapping.Remap(bundle));
  ASSERT_EQ(mapping.tensors().size(), kTensors);
  EXPECT_TRUE(SameBytes(MappedReader().Read(Must(mapping.Find("t199999")), 1), Filled(1, 7)));
  EXPECT_LE(usage().reserved_bytes, 8 * kMiB);
}

}  // namespace
}  // namespace gpumemd
