// The core without gRPC, mostly under concurrency. It uses the fake driver when $FAKE_CUDA is set.

#include <atomic>
#include <future>

#include "server/operations/buffers.h"
#include "server/operations/bundles.h"
#include "server/operations/copies.h"
#include "server/operations/exports.h"
#include "server/operations/listing.h"
#include "server/operations/move.h"
#include "server/operations/publish.h"
#include "server/operations/streams.h"
#include "tests/support/actor.h"
#include "tests/support/scratch_folder.h"

namespace gpumemd::server {
namespace {

std::unique_ptr<Engine> StartEngine(const EngineOptions& options = {
                                        .memory = {.pinned_bytes = kGiB}}) {
  const auto choice = std::getenv("FAKE_CUDA") ? BackendChoice::kCuda : BackendChoice::kCpu;
  return Must(Engine::Create(
      Must(OpenBackend({.choice = choice, .cpu_devices = 2, .cpu_bytes = kGiB})), options));
}

class EngineTest : public testing::Test {
 protected:
  static void InParallel(int count, const std::function<void(int)>& work) {
    std::vector<std::jthread> threads;
    threads.reserve(count);
    for (int i = 0; i < count; ++i) threads.emplace_back(work, i);
  }

  void TearDown() override {
    for (const auto& lease : engine_->leases().List()) {
      engine_->leases().End(lease, "the test ended");
    }
    EXPECT_TRUE(Eventually([this] { return engine_->GetUsage().reserved_bytes == 0; }));
  }

  const ScratchFolder folder_;
  std::unique_ptr<Engine> engine_ = StartEngine();
  std::vector<DeviceInfo> devices_ = Must(engine_->pools().ListDevices());
};

TEST_F(EngineTest, ThreadsOfOneLeaseShareItsStreamsAndBlocks) {
  Actor shared(*engine_);
  InParallel(4, [&](int thread) {
    Caller caller(*engine_, *shared.lease, Uninterrupted);
    std::mt19937 random(thread);
    const auto any_device = [&] { return devices_[random() % devices_.size()].id; };
    for (int round = 0; round < 40; ++round) {
      const ByteVector data = RandomBytes(1 + (random() % 200'000), random());
      const std::string from = Must(Allocate(caller, data.size(), any_device())).handle;
      const BufferInfo to = Must(Allocate(caller, data.size(), any_device()));
      ASSERT_TRUE(SameBytes(Must(Read(caller, {to.handle})), Filled(data.size(), 0)));
      ASSERT_OK(Write(caller, from, data));
      const std::string stream = Must(CreateStream(caller, to.device)).id;
      ASSERT_OK(Copy(caller, to.handle, 0, {from}, {stream}));
      ASSERT_OK(WaitEvent(caller, Must(RecordEvent(caller, stream)), {}));
      ASSERT_OK(caller.Remove<UserStream>(stream));
      ASSERT_OK(caller.Remove<View>(from));
      ASSERT_TRUE(SameBytes(Must(Read(caller, {to.handle})), data));
      ASSERT_OK(caller.Remove<View>(to.handle));
    }
  });
}

TEST_F(EngineTest, AnEventInABurstCompletesAfterTheWorkBeforeIt) {
  constexpr std::uint32_t kCount = 2000;
  Actor actor(*engine_);
  const std::string cell = Must(Allocate(actor.caller, sizeof kCount, {})).handle;
  const std::string other = Must(CreateStream(actor.caller, {})).id;
  std::vector<std::jthread> pollers;
  for (std::uint32_t value = 1; value <= kCount; ++value) {
    ASSERT_OK(Memset(actor.caller, {cell}, value, sizeof value, {}));
    if (value % 500 != 0) continue;
    // It reads a copy, which no later work writes.
    const std::string copy = Must(Allocate(actor.caller, sizeof value, {})).handle;
    ASSERT_OK(Copy(actor.caller, copy, 0, {cell}, {}));
    pollers.emplace_back([&, value, copy, event = Must(RecordEvent(actor.caller, {}))] {
      Caller caller(*engine_, *actor.lease, Uninterrupted);
      while (!Must(QueryEvent(caller, event, /*wait=*/false))) std::this_thread::yield();
      EXPECT_TRUE(
          SameBytes(Must(Read(caller, {copy}, other)), std::as_bytes(std::span(&value, 1))));
    });
  }
}

TEST_F(EngineTest, ALeaseMayEndUnderItsCalls) {
  for (int round = 0; round < 20; ++round) {
    Actor actor(*engine_);
    std::atomic<int> calls = 0;
    InParallel(3, [&](int thread) {
      if (thread == 0) {
        ASSERT_TRUE(Eventually([&] { return calls > round; }));
        engine_->leases().End(actor.lease, "of the test");
        return;
      }
      Caller caller(*engine_, *actor.lease, Uninterrupted);
      absl::Status status;
      for (; status.ok(); ++calls) {
        const auto buffer = Allocate(caller, 100'000, {});
        status = buffer.ok() ? Memset(caller, {buffer->handle}, 1, 1, {}) : buffer.status();
        if (status.ok()) status = caller.Remove<View>(buffer->handle);
      }
      EXPECT_FAILS(kLeaseEnded, "of the test", status);
    });
  }
}

TEST_F(EngineTest, WhatIsPublishedNeverChangesUnderARacingWriter) {
  for (int round = 0; round < 20; ++round) {
    Actor owner(*engine_);
    Actor writer(*engine_);
    const std::string handle = Must(Allocate(owner.caller, 100'000, {})).handle;
    const std::string theirs = Must(Retain(writer.caller, {handle}, false)).handle;
    std::atomic<int> accepted = 0;
    auto writing = std::async(std::launch::async, [&] {
      while (Memset(writer.caller, {theirs}, (accepted + 1) % 256, 1, {.wait = accepted % 8 == 0})
                 .ok()) {
        ++accepted;
      }
    });
    ASSERT_TRUE(Eventually([&] { return accepted > round; }));
    const TensorLayout layout = Must(TensorLayout::Make(Dtype::kU8, {100'000}));
    EXPECT_OK(Publish(owner.caller, {.name = "x", .tensors = {{"t", handle, layout}}}));
    const ByteVector seen = Must(Read(owner.caller, {handle}));
    writing.get();
    EXPECT_TRUE(SameBytes(seen, Filled(100'000, accepted % 256)));
  }
  EXPECT_OK(engine_->bundles().Remove({"default", "x"}, {}));
}

TEST_F(EngineTest, ReadersAndMappersSeeTheSameBytesWhileABundleMoves) {
  Actor owner(*engine_);
  const ByteVector data = RandomBytes(300'000);
  const std::string handle = Must(Allocate(owner.caller, data.size(), {})).handle;
  ASSERT_OK(Write(owner.caller, handle, data));
  const TensorLayout layout = Must(TensorLayout::Make(Dtype::kU8, {300'000}));
  ASSERT_OK(Publish(owner.caller, {.name = "x", .tensors = {{"t", handle, layout}}}));
  std::atomic<int> moves = 0;
  InParallel(4, [&](int thread) {
    Actor actor(*engine_);
    while (moves < 20) {
      if (thread < 2) {
        const auto moved = Move(actor.caller, {"x"}, thread == 0 ? "cpu:1" : "", {});
        if (!moved.ok()) {
          EXPECT_FAILS(kBusy, "mapped", moved);
        }
        moves += moved.ok() && moved->moved ? 1 : 0;
        continue;
      }
      const std::string opened = Must(Open(actor.caller, {"x"})).buffers.at(0).handle;
      EXPECT_OK(engine_->leases().Redeem(Must(IssueTicket(actor.caller, {{opened}})).id));
      EXPECT_TRUE(SameBytes(Must(Read(actor.caller, {opened})), data));
      EXPECT_OK(actor.caller.Remove<View>(opened));
    }
  });
  EXPECT_OK(Move(owner.caller, {"x"}, "cpu:1", {}));
  EXPECT_EQ(engine_->GetUsage().used_bytes, data.size());
  EXPECT_EQ(Must(Describe(owner.caller, handle)).device, "cpu:1");
  EXPECT_OK(engine_->bundles().Remove({"default", "x"}, {}));
}

TEST_F(EngineTest, ReadersThatEvictEachOthersBundlesSeeTheRightBytes) {
  constexpr int kBundles = 6;
  constexpr std::uint64_t kSize = 2 * kMiB;
  engine_.reset();
  // The device has room for four, and host memory for one.
  engine_ = StartEngine({.memory = {.device_bytes = 4 * kSize, .pinned_bytes = 3 * kSize},
                         .store = {.state_dir = folder_.path()}});
  std::vector<ByteVector> contents;
  for (int i = 0; i < kBundles; ++i) {
    Actor owner(*engine_);
    const std::string handle = Must(Allocate(owner.caller, kSize, {})).handle;
    ASSERT_OK(Write(owner.caller, handle, contents.emplace_back(RandomBytes(kSize, i))));
    const TensorLayout layout = Must(TensorLayout::Make(Dtype::kBF16, {kSize / 2}));
    ASSERT_OK(
        Publish(owner.caller, {.name = std::to_string(i), .tensors = {{"t", handle, layout}}}));
    ASSERT_OK(owner.caller.Remove<View>(handle));
  }
  InParallel(3, [&](int thread) {
    Actor actor(*engine_);
    std::mt19937 random(thread);
    for (int round = 0; round < 20; ++round) {
      const std::size_t i = random() % kBundles;
      const std::string opened = Must(Open(actor.caller, {std::to_string(i)})).buffers.at(0).handle;
      EXPECT_TRUE(SameBytes(Must(Read(actor.caller, {opened})), contents[i]));
      EXPECT_OK(actor.caller.Remove<View>(opened));
    }
  });
  for (int i = 0; i < kBundles; ++i) {
    EXPECT_OK(engine_->bundles().Remove({"default", std::to_string(i)}, {}));
  }
}

TEST_F(EngineTest, OneOfManyClaimantsBuildsAtATime) {
  constexpr int kQuitters = 3;
  std::atomic<int> building = 0;
  std::atomic<int> turns = 0;
  InParallel(8, [&](int) {
    Actor actor(*engine_);
    const Claimed claimed = Must(TakeClaim(actor.caller, "x", BundleTable::Deadline::max()));
    if (std::holds_alternative<BundleInfo>(claimed)) return;
    EXPECT_EQ(++building, 1);
    if (++turns > kQuitters) {
      EXPECT_OK(Publish(actor.caller, {.name = "x"}));
    }
    --building;
    engine_->leases().End(actor.lease, "of the test");
  });
  EXPECT_EQ(turns, kQuitters + 1);
}

TEST_F(EngineTest, HeldPiecesCannotStarveOtherTransfers) {
  Actor actor(*engine_);
  const ByteVector data = RandomBytes(4096);
  const std::string handle = Must(Allocate(actor.caller, data.size(), {})).handle;
  ASSERT_OK(Write(actor.caller, handle, data));
  std::vector<Download::Piece> stalled;
  for (std::uint64_t i = 0; i <= StagingPool::kPoolBytes / StagingPool::kSlotBytes; ++i) {
    stalled.push_back(Must(Must(BeginDownload(actor.caller, {handle}, {})).Next(Uninterrupted)));
  }
  ASSERT_OK(Write(actor.caller, handle, data));
  for (const Download::Piece& piece : stalled) EXPECT_TRUE(SameBytes(piece.bytes, data));
}

TEST_F(EngineTest, ShutdownWaitsForHeldPieces) {
  const ByteVector data = RandomBytes(100'000);
  for (const DeviceInfo& device : {devices_.front(), devices_.back()}) {
    Download::Piece piece = [&] {
      Actor actor(*engine_);
      const std::string handle = Must(Allocate(actor.caller, data.size(), device.id)).handle;
      EXPECT_OK(Write(actor.caller, handle, data));
      return Must(Must(BeginDownload(actor.caller, {handle}, {})).Next(Uninterrupted));
    }();
    const auto shutdown = std::async(std::launch::async, [this] { engine_.reset(); });
    EXPECT_EQ(shutdown.wait_for(std::chrono::milliseconds(300)), std::future_status::timeout)
        << device.id;
    EXPECT_TRUE(SameBytes(piece.bytes, data));
    piece = {};
    shutdown.wait();
    engine_ = StartEngine();
  }
}

TEST_F(EngineTest, ADestroyedStreamCountsUntilItsWorkIsDone) {
  Actor actor(*engine_);
  Gate gate;
  const std::string busy = Must(CreateStream(actor.caller, {})).id;
  gate.Block(actor.caller, busy);
  ASSERT_OK(actor.caller.Remove<UserStream>(busy));
  for (std::uint64_t i = 1; i < kLimits.streams; ++i) ASSERT_OK(CreateStream(actor.caller, {}));
  EXPECT_FAILS(kLimitExceeded, "streams", CreateStream(actor.caller, {}));
  gate.Open();
  ASSERT_OK(Synchronize(actor.caller, {}));
  EXPECT_OK(CreateStream(actor.caller, {}));
}

TEST_F(EngineTest, ACopyKeepsItsPlaceInAStreamOfAThirdDevice) {
  Actor actor(*engine_);
  Caller& caller = actor.caller;
  const ByteVector data = RandomBytes(4096);
  const std::string from = Must(Allocate(caller, data.size(), {})).handle;
  const std::string to = Must(Allocate(caller, data.size(), "cpu:0")).handle;
  const std::string last = Must(Allocate(caller, data.size(), "cpu:1")).handle;
  const std::string stream = Must(CreateStream(caller, "cpu:1")).id;
  ASSERT_OK(Write(caller, from, data));
  Gate gate;
  gate.Block(caller, stream);
  ASSERT_OK(Copy(caller, to, 0, {from}, {stream}));
  ASSERT_OK(Copy(caller, last, 0, {to}, {stream}));
  EXPECT_TRUE(SameBytes(Must(Read(caller, {to})), Filled(data.size(), 0)));
  gate.Open();
  EXPECT_TRUE(SameBytes(Must(Read(caller, {last}, stream)), data));
}

TEST_F(EngineTest, AnInterruptedSynchronizeLeavesAFailureForTheNext) {
  Actor actor(*engine_);
  const UserStream stream = Must(actor.caller.FindStream(Must(CreateStream(actor.caller, {})).id));
  const auto fail = [](Stream&) { return Error(Reason::kDeviceError, "the work failed"); };
  const Fence work = Must(stream.timeline->Submit(*stream.device, {.issue = fail, .slow = true}));
  ASSERT_OK(work->Wait(Uninterrupted));

  Gate gate;
  gate.Block(actor.caller, {});
  const auto give_up = [] { return Error(Reason::kCancelled, "given up"); };
  Caller impatient(*engine_, *actor.lease, give_up);
  EXPECT_FAILS(kCancelled, "given up", Synchronize(impatient, {}));
  gate.Open();
  EXPECT_FAILS(kDeviceError, "the work failed", Synchronize(actor.caller, {}));
  EXPECT_OK(Synchronize(actor.caller, {}));
}

TEST_F(EngineTest, PagesOfLeasesGoOnAfterTheLastOneHasEnded) {
  const Actor first(*engine_);
  const Actor second(*engine_);
  ASSERT_OK(engine_->leases().Open({.tenant = "other"}));
  const Actor third(*engine_);
  const Principal member{.role = Role::kReadWrite};
  const Page<LeaseInfo> page = Must(ListLeases(*engine_, member, {.size = 2}));
  ASSERT_EQ(page.entries.size(), 2);
  engine_->leases().End(second.lease, "of the test");

  const Page<LeaseInfo> rest = Must(ListLeases(*engine_, member, {1, page.next_token}));
  ASSERT_EQ(rest.entries.size(), 1);
  EXPECT_EQ(rest.entries[0].id, third.lease->token().lease);
  EXPECT_EQ(rest.next_token, "");
  EXPECT_EQ(Must(ListLeases(*engine_, {.role = Role::kAdmin}, {})).entries.size(), 3);
  EXPECT_FAILS(kInvalidArgument, "page token", ListLeases(*engine_, member, {.token = "x"}));
}

TEST_F(EngineTest, PagesOfBundlesStayWithinTheirPrefix) {
  Actor actor(*engine_);
  for (const char* name : {"a", "b", "b1", "b2", "b3", "c"}) {
    ASSERT_OK(Publish(actor.caller, {.name = name}));
  }
  std::string names;
  PageRequest request{.size = 2};
  do {
    const Page<BundleInfo> page = ListBundles(*engine_, "default", "b", request);
    for (const BundleInfo& bundle : page.entries) names += bundle.name + ' ';
    names += '|';
    request.token = page.next_token;
  } while (!request.token.empty());
  EXPECT_EQ(names, "b b1 |b2 b3 |");
}

}  // namespace
}  // namespace gpumemd::server
