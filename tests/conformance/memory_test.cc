// Storage, handles, and moving bytes.

#include <limits>

#include "gpumemd/typed_buffer.h"
#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

using MemoryTest = ConformanceTest;

TEST_F(MemoryTest, DevicesAreFoundByIdKindAndUuid) {
  const auto devices = Must(client().ListDevices());
  EXPECT_EQ(devices.front().id, client().info().backend + ":0");
  EXPECT_EQ(Allocate(1).device(), devices.front().id);
  EXPECT_EQ(Allocate(1, {"cpu"}).device(), "cpu:0");
  for (const DeviceInfo& device : devices) {
    EXPECT_EQ(Allocate(1, {device.uuid}).device(), device.id);
    EXPECT_GT(device.free_bytes, 0);
    EXPECT_LE(device.free_bytes, device.total_bytes);
  }
  EXPECT_FAILS(kUnknownDevice, "cpu:0, cpu:1", client().Allocate(1, {"cuda:99"}));
}

TEST_F(MemoryTest, StorageIsZeroAlsoWhenReused) {
  const Buffer keeps_the_block = Allocate(1);
  for (const AllocateOptions& place : Places()) {
    for (const std::uint64_t size : {1UL, 1000UL, kMiB, (3 * kMiB) + 1}) {
      for (int round = 0; round < 3; ++round) {
        const Buffer buffer = Allocate(size, place);
        ASSERT_TRUE(Holds(buffer, Filled(size, 0))) << place.device;
        ASSERT_OK(buffer.Memset(0xEE, {.wait = true}));
      }
    }
  }
}

TEST_F(MemoryTest, EmptyStorageTakesNoBlock) {
  const Buffer empty = Must(client().Upload({}));
  EXPECT_OK(empty.Memset(1));
  EXPECT_OK(empty.CopyFrom(empty));
  EXPECT_TRUE(Holds(Must(empty.To("cpu:1")), {}));
  EXPECT_EQ(usage().reserved_bytes, 0);
}

TEST_F(MemoryTest, EveryTransferPathKeepsBytesAndSparesItsNeighbours) {
  for (const Client& client : {Connect(), Connect({.shared_memory = false}), ConnectTcp()}) {
    for (const std::uint64_t size : {1UL, 128 * kKiB, (128 * kKiB) + 1, kMiB, (21 * kMiB) + 3}) {
      const Buffer buffer = Must(client.Allocate(size + 20));
      const ByteVector data = RandomBytes(size, size);
      ByteVector expected = Filled(size + 20, 7);
      std::ranges::copy(data, expected.begin() + 13);
      ASSERT_OK(buffer.Memset(7));
      ASSERT_OK(buffer.Upload(data, {.offset = 13}));
      EXPECT_TRUE(Holds(buffer, expected));
      ByteVector part(size);
      ASSERT_OK(buffer.Download(part, {.offset = 13}));
      EXPECT_TRUE(SameBytes(part, data));
    }
  }
}

TEST_F(MemoryTest, ProgressGrowsToTheTotal) {
  const ByteVector data = RandomBytes(40 * kMiB);
  std::vector<std::uint64_t> seen;
  ASSERT_OK(ConnectTcp().Upload(data, {}, [&](std::uint64_t done, std::uint64_t total) {
    EXPECT_EQ(total, data.size());
    seen.push_back(done);
  }));
  EXPECT_TRUE(std::ranges::is_sorted(seen));
  EXPECT_EQ(seen.back(), data.size());
}

TEST_F(MemoryTest, BadRangesFailBeforeAnyByteIsTouched) {
  constexpr std::uint64_t kHuge = std::numeric_limits<std::uint64_t>::max();
  const Buffer buffer = Allocate(2048);
  EXPECT_FAILS(kOutOfRange, "upload of 4096 bytes at offset 1024 exceeds the buffer's 2048",
               buffer.Upload(Filled(4096, 1), {.offset = 1024}));
  EXPECT_FAILS(kOutOfRange, "memset", buffer.Memset(1, {.offset = 8, .size = kHuge}));
  EXPECT_FAILS(kOutOfRange, "memset", buffer.Memset(1, {.offset = kHuge, .size = 2}));
  EXPECT_FAILS(kOutOfRange, "download", buffer.Download({.offset = 2049}));
  EXPECT_FAILS(kOutOfRange, "destination", buffer.CopyFrom(buffer, {.offset = 1}));
  EXPECT_FAILS(kOutOfRange, "source", buffer.CopyFrom(buffer, {.source_offset = 1, .size = 2048}));
  EXPECT_FAILS(kOutOfRange, "view", buffer.View({.offset = 2048, .size = 1}));
  EXPECT_TRUE(Holds(buffer, Filled(2048, 0)));
}

TEST_F(MemoryTest, MemsetRepeatsValuesOfOneTwoAndFourBytes) {
  for (const AllocateOptions& place : Places()) {
    for (const int width : {1, 2, 4}) {
      constexpr std::uint64_t kSize = 100'004;
      const Buffer buffer = Allocate(kSize + 8, place);
      const std::uint32_t value = 0x04030201U & (0xFFFFFFFFU >> (32 - (8 * width)));
      ASSERT_OK(buffer.Memset(value, {.offset = 4, .size = kSize, .value_bytes = width}));
      ByteVector expected(kSize + 8);
      for (std::uint64_t i = 0; i < kSize; ++i) {
        expected[4 + i] = static_cast<std::byte>((i % width) + 1);
      }
      EXPECT_TRUE(Holds(buffer, expected)) << place.device << width;
    }
  }
  const Buffer buffer = Allocate(16);
  EXPECT_FAILS(kInvalidArgument, "does not fit", buffer.Memset(256));
  EXPECT_FAILS(kInvalidArgument, "not 3", buffer.Memset(1, {.value_bytes = 3}));
  EXPECT_FAILS(kInvalidArgument, "multiples of 4",
               Must(buffer.View({.offset = 2, .size = 8})).Memset(1, {.value_bytes = 4}));
}

TEST_F(MemoryTest, CopiesBetweenEveryPairOfPlaces) {
  const ByteVector data = RandomBytes((2 * kMiB) + 77);
  ByteVector expected(data.size() + 8);
  std::copy(data.begin() + 3, data.end(), expected.begin() + 5);
  for (const AllocateOptions& from : Places()) {
    const Buffer source = Must(client().Upload(data, from));
    for (const AllocateOptions& to : Places()) {
      const Buffer target = Allocate(expected.size(), to);
      ASSERT_OK(target.CopyFrom(source, {.offset = 5, .source_offset = 3}));
      EXPECT_TRUE(Holds(target, expected)) << from.device << " to " << to.device;
    }
  }
}

TEST_F(MemoryTest, OverlappingCopiesActLikeMemmove) {
  constexpr std::uint64_t kSize = (3 * kMiB) + 5;
  for (const std::uint64_t distance : {0UL, 1UL, 4096UL, kMiB + 1, kSize - 1}) {
    for (const bool up : {false, true}) {
      ByteVector expected = RandomBytes(kSize + distance);
      const Buffer buffer = Must(client().Upload(expected));
      const std::uint64_t to = up ? distance : 0;
      const Buffer source = Must(buffer.View({.offset = distance - to, .size = kSize}));
      ASSERT_OK(buffer.CopyFrom(source, {.offset = to}));
      std::memmove(&expected[to], &expected[distance - to], kSize);
      EXPECT_TRUE(Holds(buffer, expected)) << distance << up;
    }
  }
}

TEST_F(MemoryTest, ToSharesStorageThatIsAlreadyThere) {
  const Buffer buffer = Must(client().Upload(Filled(64, 1)));
  const Buffer same = Must(buffer.To(buffer.device()));
  const Buffer other = Must(buffer.To("cpu:1"));
  ASSERT_OK(buffer.Memset(2));
  EXPECT_TRUE(Holds(same, Filled(64, 2)));
  EXPECT_TRUE(Holds(other, Filled(64, 1)));
  EXPECT_EQ(usage().used_bytes, 128);
}

TEST_F(MemoryTest, ViewsOnlyNarrowAndKeepStorageAlive) {
  const ByteVector data = RandomBytes(100);
  const Buffer buffer = Must(client().Upload(data));
  const Buffer view = Must(buffer.View({.offset = 10, .size = 20, .read_only = true}));
  ASSERT_OK(buffer.Release());
  ASSERT_OK(buffer.Release());
  EXPECT_FAILS(kUnknownHandle, "released", buffer.Download());
  EXPECT_TRUE(Holds(Must(view.View({.offset = 5})), std::span(data).subspan(15, 15)));
  EXPECT_FAILS(kOutOfRange, "20", view.View({.size = 21}));
  EXPECT_FAILS(kReadOnly, "writable", Must(view.View()).Memset(0));
  EXPECT_FAILS(kReadOnly, "writable", view.Upload(Filled(1, 0)));
  EXPECT_TRUE(Must(view.Describe()).read_only);
  EXPECT_EQ(usage().used_bytes, 100);
}

TEST_F(MemoryTest, AnotherClientMustRetainAHandleAndThenKeepsIt) {
  const Client other = ConnectTcp();
  const Buffer theirs = Must(other.Upload(Filled(10, 3)));
  EXPECT_FAILS(kOtherLease, "Retain", Allocate(10).CopyFrom(theirs));
  Batch release;
  release.Release(theirs);
  EXPECT_FAILS(kOtherLease, "another lease", client().Run(release).status());
  const Buffer mine = Must(client().Retain(theirs.handle()));
  ASSERT_OK(other.Close());
  EXPECT_TRUE(Holds(mine, Filled(10, 3)));
  EXPECT_FAILS(kLeaseEnded, "closed", theirs.Download());
  EXPECT_FAILS(kUnknownHandle, "ended", client().Retain(theirs.handle()));
  EXPECT_FAILS(kInvalidArgument, "not one that gpumemd made", client().Retain("nonsense"));
}

TEST_F(MemoryTest, ObjectsOfTwoDaemonsDoNotMix) {
  const auto second = Must(TestDaemon::Start({.backend = "cpu"}));
  const Client other = Must(Client::Connect(second->address()));
  const Buffer foreign = Must(other.Allocate(8));
  const Stream stream = Must(other.CreateStream());
  EXPECT_FAILS(kOtherDaemon, "another daemon", Allocate(8).CopyFrom(foreign));
  EXPECT_FAILS(kOtherDaemon, "stream", Allocate(8).Memset(0, {.stream = &stream}));
  EXPECT_FAILS(kOtherDaemon, "event", client().WaitEvent(Must(stream.RecordEvent())));
  EXPECT_FAILS(kOtherDaemon, "handle", client().Publish("x", {{"x", Tensor::Bytes(foreign)}}));
}

TEST_F(MemoryTest, SmallBuffersShareABlockButLeasesDoNot) {
  std::vector<Buffer> buffers;
  buffers.reserve(101);
  for (int i = 0; i < 100; ++i) buffers.push_back(Allocate(1000));
  EXPECT_EQ(usage().reserved_bytes, 2 * kMiB);
  buffers.push_back(Must(Connect().Allocate(1000)));
  const Usage now = usage();
  EXPECT_EQ(now.reserved_bytes, 4 * kMiB);
  EXPECT_EQ(now.tenants.at("default").used_bytes, 101'000);
  EXPECT_EQ(now.devices.at(buffers[0].device()).used_bytes, 101'000);
  buffers.clear();
  EXPECT_TRUE(Eventually([&] {
    const DeviceUsage device = usage().devices.at(client().info().backend + ":0");
    return device.reserved_bytes == 0 && device.cached_bytes == 0;
  }));
}

TEST_F(MemoryTest, TypedBuffersCountElements) {
  struct Point {
    float x, y;
    bool operator==(const Point&) const = default;
  };
  static_assert(!Element<std::string>);
  const std::vector<Point> points = {{1, 2}, {3, 4}, {5, 6}};
  const auto buffer = Must(TypedBuffer<Point>::Allocate(client(), 3));
  ASSERT_OK(buffer.Upload(points));
  EXPECT_EQ(Must(buffer.Download()), points);
  EXPECT_EQ(Must(Must(buffer.View(2, 1)).Download()).front(), points[2]);
  EXPECT_FAILS(kInvalidArgument, "expected 3 elements, found 2",
               buffer.Upload(std::span(points).first(2)));
  std::vector<Point> longer(4);
  EXPECT_FAILS(kInvalidArgument, "expected 3 elements, found 4", buffer.Download(longer));
  EXPECT_FAILS(kOutOfRange, "overflow", TypedBuffer<Point>::Allocate(client(), 1UL << 62));
  EXPECT_FAILS(kInvalidArgument, "whole number", TypedBuffer<Point>::From(Allocate(9)));
  const auto floats = Must(TypedBuffer<float>::From(buffer.buffer()));
  ASSERT_OK(floats.Fill(1.5F));
  EXPECT_EQ(Must(floats.Download()), std::vector(6, 1.5F));
}

class LimitTest : public ConformanceTest {
  TestDaemonOptions daemon_options() const override { return {.memory_limit = 64 * kMiB}; }
};

TEST_F(LimitTest, OutOfMemoryGivesTheFiguresAndLeavesNothing) {
  const Buffer held = Allocate(48 * kMiB);
  EXPECT_FAILS(kOutOfMemory,
               "requested 33554432 bytes (32 MiB), free 16777216 (16 MiB), limit 67108864 (64 MiB)",
               client().Allocate(32 * kMiB));
  EXPECT_FAILS(kOutOfMemory, "requested", client().Allocate(~0UL));
  EXPECT_EQ(usage().reserved_bytes, 48 * kMiB);
  EXPECT_EQ(usage().handles, 1);
  EXPECT_OK(client().Allocate(16 * kMiB));
}

TEST_F(LimitTest, ADestructorHasReleasedWhenItReturnsOnAnyThread) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([this] {
      for (int i = 0; i < 200; ++i) {
        const std::string handle = Allocate(1).handle();
        EXPECT_FAILS(kUnknownHandle, "released", client().Retain(handle));
      }
    });
  }
}

TEST_F(LimitTest, AllocateWaitsForMemoryThatQueuedWorkStillHolds) {
  Batch batch;
  for (std::uint64_t round = 0; round < 10; ++round) {
    const auto all = batch.Allocate((64 - (round % 3 * 2)) * kMiB);
    batch.Memset(all, 1);
    batch.Release(all);
  }
  EXPECT_OK(client().Run(batch).status());
}

}  // namespace
}  // namespace gpumemd
