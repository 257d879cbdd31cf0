// Streams, events and threads.

#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

using OrderTest = ConformanceTest;

TEST_F(OrderTest, DefaultStreamsKeepTheOrderOfCallsAcrossDevices) {
  std::vector<Buffer> chain;
  for (const AllocateOptions& place : Places()) chain.push_back(Allocate(4096, place));
  Delay(client());
  ASSERT_OK(chain[0].Memset(9));
  for (std::size_t i = 1; i < chain.size(); ++i) ASSERT_OK(chain[i].CopyFrom(chain[i - 1]));
  ASSERT_OK(chain[0].Memset(1));
  EXPECT_TRUE(Holds(chain.back(), Filled(4096, 9)));
}

TEST_F(OrderTest, AnUploadComesAfterQueuedWork) {
  for (const Client& client : {Connect(), ConnectTcp()}) {
    const Buffer buffer = Must(client.Allocate(2 * kMiB));
    Delay(client);
    ASSERT_OK(buffer.Memset(1));
    ASSERT_OK(buffer.Upload(Filled(2 * kMiB, 2)));
    EXPECT_TRUE(Holds(buffer, Filled(2 * kMiB, 2)));
  }
}

TEST_F(OrderTest, OtherStreamsAndLeasesComeAfterTheZeroing) {
  const Client other = Connect();
  const Stream stream = Must(other.CreateStream());
  ASSERT_OK(Allocate(4 * kMiB).Memset(0xEE, {.wait = true}));  // Leaves a dirty block in the cache.
  Delay(client());
  const Buffer fresh = Allocate(4 * kMiB);
  const Buffer theirs = Must(other.Retain(fresh.handle()));
  ASSERT_OK(theirs.Memset(5, {.size = 10, .stream = &stream}));
  ByteVector expected(4 * kMiB);
  std::fill_n(expected.begin(), 10, std::byte{5});
  EXPECT_TRUE(SameBytes(Must(theirs.Download({.stream = &stream})), expected));
  EXPECT_TRUE(Holds(fresh, expected));
}

TEST_F(OrderTest, EventsOrderStreamsOfAnyDeviceAndLease) {
  const Client other = ConnectTcp();
  for (const DeviceInfo& device : Must(client().ListDevices())) {
    const Buffer source = Allocate(4096);
    const Buffer shared = Must(other.Retain(source.handle()));
    const Buffer target = Must(other.Allocate(4096, {device.id}));
    const Stream producer = Must(client().CreateStream());
    const Stream consumer = Must(other.CreateStream(device.id));
    Delay(client(), &producer);
    ASSERT_OK(source.Memset(6, {.stream = &producer}));
    const Event ready = Must(producer.RecordEvent());
    ASSERT_OK(consumer.WaitEvent(other.BorrowEvent(ready.id())));
    ASSERT_OK(target.CopyFrom(shared, {.stream = &consumer}));
    ASSERT_OK(consumer.Synchronize());
    EXPECT_TRUE(Must(ready.Query()));
    EXPECT_TRUE(Holds(target, Filled(4096, 6))) << device.id;
  }
}

TEST_F(OrderTest, DefaultStreamsWaitForAnEventThatWasDropped) {
  const Buffer buffer = Allocate(64);
  const Stream stream = Must(client().CreateStream());
  Delay(client(), &stream);
  ASSERT_OK(buffer.Memset(3, {.stream = &stream}));
  ASSERT_OK(client().WaitEvent(Must(stream.RecordEvent())));
  EXPECT_TRUE(Holds(Must(buffer.To("cpu:1")), Filled(64, 3)));
}

TEST_F(OrderTest, SynchronizeCoversDestroyedStreams) {
  const Buffer buffer = Allocate(64);
  {
    const Stream stream = Must(client().CreateStream());
    Delay(client(), &stream);
    ASSERT_OK(buffer.Memset(3, {.stream = &stream}));
  }
  ASSERT_OK(client().Synchronize());
  EXPECT_TRUE(Holds(buffer, Filled(64, 3)));
}

TEST_F(OrderTest, QueuedWorkFinishesAfterItsLeaseHasEnded) {
  const Buffer target = Allocate(4096);
  const Client other = Connect();
  const Buffer source = Must(other.Upload(Filled(4096, 8)));
  Delay(other);
  ASSERT_OK(Must(other.Retain(target.handle())).CopyFrom(source));
  const Event done = Must(other.RecordEvent());
  ASSERT_OK(client().WaitEvent(done));
  ASSERT_OK(other.Close());
  EXPECT_TRUE(Holds(target, Filled(4096, 8)));
}

TEST_F(OrderTest, OnlyAMemsetNeedsAStreamOfItsDevice) {
  const Stream stream = Must(client().CreateStream("cpu:1"));
  const Buffer buffer = Allocate(8);
  EXPECT_FAILS(kInvalidArgument, "the stream is on cpu:1", buffer.Memset(0, {.stream = &stream}));
  EXPECT_OK(buffer.CopyFrom(buffer, {.stream = &stream}));
}

TEST_F(OrderTest, ReleasingAStreamOrAnEventEndsItForAllCopiesButNotItsWork) {
  const Buffer buffer = Allocate(64);
  const Stream stream = Must(client().CreateStream());
  Delay(client(), &stream);
  ASSERT_OK(buffer.Memset(3, {.stream = &stream}));
  const Event event = Must(stream.RecordEvent());
  ASSERT_OK(client().WaitEvent(event));
  for (int repeat = 0; repeat < 2; ++repeat) {
    ASSERT_OK(Stream(stream).Release());
    ASSERT_OK(Event(event).Release());
  }
  EXPECT_FAILS(kUnknownHandle, "stream", stream.RecordEvent());
  EXPECT_FAILS(kUnknownHandle, "event", event.Query());
  EXPECT_TRUE(Holds(buffer, Filled(64, 3)));
}

TEST_F(OrderTest, ABorrowedEventStaysItsOwners) {
  const Event event = Must(client().RecordEvent());
  ASSERT_OK(client().BorrowEvent(event.id()).Release());
  EXPECT_OK(event.Synchronize());
  EXPECT_FAILS(kInvalidArgument, "UTF-8", client().BorrowEvent("\xff").Query());
  EXPECT_FAILS(kInvalidArgument, "UTF-8", client().WaitEvent(client().BorrowEvent("\xff")));
}

TEST_F(OrderTest, OneClientServesManyThreads) {
  for (const Client& client : {Connect(), ConnectTcp()}) {
    std::vector<std::jthread> threads;
    threads.reserve(8);
    for (int thread = 0; thread < 8; ++thread) {
      threads.emplace_back([&client, thread] {
        for (int i = 0; i < 10; ++i) {
          const ByteVector data = RandomBytes(1 + (i * 150'000), (thread * 100) + i);
          EXPECT_TRUE(Holds(Must(Must(client.Upload(data)).To("cpu:1")), data));
        }
      });
    }
  }
}

TEST_F(OrderTest, AReleaseMayRaceAnyOperation) {
  const ByteVector data = RandomBytes(2 * kMiB);
  const Client remote = ConnectTcp();
  const Buffer other = Must(remote.Allocate(data.size()));
  for (int round = 0; round < 20; ++round) {
    const Buffer buffer = Must(remote.Upload(data));
    const auto expect_done_or_gone = [](const absl::Status& status) {
      EXPECT_TRUE(status.ok() || ReasonOf(status) == Reason::kUnknownHandle) << status;
    };
    const std::jthread uploader([&] { expect_done_or_gone(buffer.Upload(data)); });
    const std::jthread copier([&] { expect_done_or_gone(other.CopyFrom(buffer)); });
    const std::jthread downloader([&] {
      const auto bytes = buffer.Download();
      expect_done_or_gone(bytes.status());
      EXPECT_TRUE(SameBytes(bytes.value_or(data), data));
    });
    std::this_thread::sleep_for(std::chrono::microseconds(round * 100));  // Varies who wins.
    EXPECT_OK(buffer.Release());
  }
}

}  // namespace
}  // namespace gpumemd
