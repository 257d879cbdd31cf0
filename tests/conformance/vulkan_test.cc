// What only the Vulkan backend has: exports in place of mappings, and blocks of several segments.

#include <fcntl.h>

#include <cstdio>
#include <filesystem>

#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

class VulkanTest : public BundleTest {
 protected:
  // More than lavapipe's largest allocation.
  static constexpr std::uint64_t kLargeBytes = (2 * kGiB) + (6 * kMiB);
  static constexpr std::uint64_t kMargin = 5 * kMiB;

  void SetUp() override {
    if (!vulkan()) GTEST_SKIP() << "needs the Vulkan backend";
    BundleTest::SetUp();
  }
  TestDaemonOptions daemon_options() const override {
    return {.arguments = {"--cpu-devices=2", "--cpu-memory=6GiB"}, .keeper = true};
  }

  static Buffer Around(const Buffer& buffer, std::uint64_t middle) {
    return Must(buffer.View({.offset = middle - kMargin, .size = 2 * kMargin}));
  }
  int RunExample(std::uint64_t bytes) const {
    const auto program =
        std::filesystem::read_symlink("/proc/self/exe").replace_filename("vulkan_import");
    const std::string command =
        fmt::format("'{}' {} '{}' >/dev/null", program.string(), bytes, daemon().address());
    return std::system(command.c_str());  // NOLINT(concurrency-mt-unsafe,cert-env33-c)
  }
};

TEST_F(VulkanTest, ADeviceIsDescribedAndFoundByItsKindAndUuid) {
  const DeviceInfo gpu = Must(client().ListDevices()).front();
  EXPECT_EQ(gpu.id, "vulkan:0");
  EXPECT_NE(gpu.name, "");
  EXPECT_NE(gpu.driver, "");
  EXPECT_EQ(gpu.driver_uuid.size(), 36);
  EXPECT_GE(gpu.threads_per_block, 256);
  for (const std::string& name : {std::string("vulkan"), gpu.uuid, gpu.uuid.substr(4)}) {
    EXPECT_EQ(Allocate(8, {name}).device(), "vulkan:0");
  }
  EXPECT_FAILS(kUnknownDevice, "vulkan:0", client().Allocate(8, {"cuda"}));
  const Buffer buffer = Allocate(256 * kMiB);
  EXPECT_LE(Must(client().ListDevices()).front().free_bytes, gpu.total_bytes - buffer.size());
}

TEST_F(VulkanTest, MappingAndExportingEachPointToTheOther) {
  const Buffer buffer = Allocate(64);
  EXPECT_FAILS(kUnsupported, "export the buffer to Vulkan", buffer.Map());
  EXPECT_FAILS(kUnsupported, "map it", Allocate(64, {"cpu"}).ExportToVulkan());
  EXPECT_FAILS(kInvalidArgument, "empty", Allocate(0).ExportToVulkan());
  EXPECT_FAILS(kNotLocal, "local socket", Must(ConnectTcp().Allocate(8)).ExportToVulkan());
  EXPECT_FAILS(kReadOnly, "",
               Must(buffer.View({.read_only = true})).ExportToVulkan({.writable = true}));
  ASSERT_OK(Publish("x", buffer));
  EXPECT_FAILS(kUnsupported, "vulkan:0 cannot be mapped", Must(client().Open("x")).Map());
  EXPECT_OK(client().Move("x", "cpu"));
}

TEST_F(VulkanTest, AnExportCountsAsAMappingAlsoInTheNextDaemon) {
  const Buffer buffer = Allocate(4096);
  std::optional exported = Must(buffer.ExportToVulkan({.writable = true}));
  EXPECT_FAILS(kBusy, "writable mapping", Publish("x", buffer));
  const int descriptor = exported->allocations.at(0).descriptor;
  EXPECT_EQ(::fcntl(descriptor, F_GETFD), FD_CLOEXEC);
  exported.reset();
  ASSERT_OK(Publish("x", buffer));

  const Client worker = Connect({.label = "worker"});
  exported = Must(Must(Must(worker.Open("x")).Find("data")).buffer.ExportToVulkan());
  ASSERT_OK(worker.Close());
  EXPECT_TRUE(TrueInForkedChild([&] {
    exported.reset();
    return true;
  }));
  EXPECT_FAILS(kBusy, "map", client().Move("x", "cpu"));
  ASSERT_OK(daemon().Restart(SIGKILL));
  ASSERT_OK(client().Reconnect());
  EXPECT_EQ(Must(client().DescribeBundle("x")).holders.at(0).label, "worker");
  exported.reset();
  EXPECT_OK(client().Move("x", "cpu"));
}

TEST_F(VulkanTest, AnotherProcessReadsAndWritesWhatItImports) {
  EXPECT_EQ(RunExample(4096), 0);
  EXPECT_EQ(RunExample(kGiB + 4096), 0);
}

TEST_F(VulkanTest, LongCopiesAndMemsetsHaveAnyAlignment) {
  constexpr std::uint64_t kSize = 300 * kKiB;
  const ByteVector data = RandomBytes(kSize + 512);
  const Buffer source = Must(client().Upload(data));
  const Buffer target = Allocate(data.size());
  for (std::uint64_t from = 0; from < 16; ++from) {
    const std::uint64_t to = std::array{0, 1, 250, 271}[from % 4] + (from / 4);
    const std::uint64_t size = kSize + (3 * from);
    ByteVector expected = Filled(data.size(), 0xEE);
    std::copy_n(&data[to + from], size, &expected[to]);
    std::fill_n(&expected[1000 + from], 5 * from, std::byte{7});
    ASSERT_OK(target.Memset(0xEE));
    ASSERT_OK(
        target.CopyFrom(Must(source.View({.offset = to + from, .size = size})), {.offset = to}));
    ASSERT_OK(target.Memset(7, {.offset = 1000 + from, .size = 5 * from}));
    EXPECT_TRUE(Holds(target, expected)) << from;

    ASSERT_OK(target.Memset(9, {.offset = to, .size = size}));
    std::fill_n(&expected[to], size, std::byte{9});
    EXPECT_TRUE(Holds(target, expected)) << from;
  }
}

TEST_F(VulkanTest, WorkAtAnyByteCrossesSegments) {
  const Buffer whole = Allocate(kLargeBytes);
  const Buffer first = Around(whole, kGiB);
  const Buffer second = Around(whole, 2 * kGiB);
  EXPECT_TRUE(Holds(second, Filled(2 * kMargin, 0)));
  ByteVector expected = RandomBytes(2 * kMargin);
  ASSERT_OK(first.Upload(expected));
  EXPECT_TRUE(Holds(Must(ConnectTcp().Retain(first.handle())), expected));

  ASSERT_OK(first.Memset(7, {.offset = kMargin - 70'001, .size = 100'002}));
  std::fill_n(&expected[kMargin - 70'001], 100'002, std::byte{7});
  EXPECT_TRUE(Holds(first, expected));
  for (const std::uint64_t shift : {0, 3, 4, 4096}) {
    ASSERT_OK(second.CopyFrom(first, {.offset = shift, .size = expected.size() - shift}));
    EXPECT_TRUE(SameBytes(Must(second.Download({.offset = shift})),
                          std::span(expected).first(expected.size() - shift)));
  }

  constexpr std::int64_t kRows = 1500;
  constexpr std::int64_t kColumns = 3002;
  const auto matrix = [](const Buffer& buffer, std::vector<std::int64_t> strides) {
    return Tensor{buffer,
                  Must(TensorLayout::Make(Dtype::kF16, {kRows, kColumns}, std::move(strides)))};
  };
  ASSERT_OK(matrix(second, {1, kRows}).CopyFrom(matrix(first, {kColumns, 1})));
  ByteVector transposed(2 * kRows * kColumns);
  for (std::int64_t i = 0; i < kRows * kColumns; ++i) {
    std::copy_n(&expected[2 * i], 2, &transposed[2 * ((i % kColumns * kRows) + (i / kColumns))]);
  }
  EXPECT_TRUE(Holds(Must(second.View({.size = transposed.size()})), transposed));

  const auto parts = Must(second.ExportToVulkan()).allocations;
  ASSERT_EQ(parts.size(), 2);
  EXPECT_EQ(std::tuple(parts[0].size, parts[0].offset, parts[0].length),
            std::tuple(kGiB, kGiB - kMargin, kMargin));
  EXPECT_EQ(std::tuple(parts[1].size, parts[1].offset, parts[1].length),
            std::tuple(6 * kMiB, 0, kMargin));
}

TEST_F(VulkanTest, TheKeeperKeepsABundleOfSeveralSegmentsThroughTwoRestarts) {
  const ByteVector data = RandomBytes(2 * kMargin);
  {
    const Buffer whole = Allocate(kLargeBytes);
    for (const std::uint64_t at : {kGiB, 2 * kGiB}) ASSERT_OK(Around(whole, at).Upload(data));
    EXPECT_TRUE(Must(Publish("x", whole)).kept);
  }
  for (const int signal : {SIGKILL, SIGTERM}) {
    ASSERT_OK(daemon().Restart(signal));
    ASSERT_OK(client().Reconnect());
    for (const std::uint64_t at : {kGiB, 2 * kGiB}) EXPECT_TRUE(Holds(Around(Open("x"), at), data));
    EXPECT_EQ(Must(Open("x").ExportToVulkan()).allocations.size(), 3);
  }
}

}  // namespace
}  // namespace gpumemd
