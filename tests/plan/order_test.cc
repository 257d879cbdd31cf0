// How runs fit in with streams, sealing and the workspace's accounting.

#include "server/operations/copies.h"
#include "server/operations/streams.h"
#include "tests/plan/fixture.h"

namespace gpumemd::server {
namespace {

using reference::Permutation;

class OrderTest : public PlanFixture {
 protected:
  static constexpr std::int64_t kSide = 48;
  static constexpr std::uint64_t kBytes = kSide * kSide;

  void TearDown() override {
    gate_.Open();
    PlanFixture::TearDown();
  }

  Gate gate_;
  const std::string last_ = devices_.back();
  const std::string to_ = Allocate(kBytes, first_);
  const std::string from_ = Allocate(kBytes, last_);
  const std::string to_stream_ = Must(CreateStream(caller_, first_)).id;
  const std::string from_stream_ = Must(CreateStream(caller_, last_)).id;
  const CreatedPlan plan_ =
      Must(CreateCopyPlan(caller_, Permutation(1, {kSide, kSide}, {1, 0}, first_, last_)));
  const PlanRun run_{plan_.id, {{to_}}, {{from_}}, {to_stream_, from_stream_}};
};

TEST_F(OrderTest, ARunComesAfterTheEarlierWorkOfAllItsStreams) {
  gate_.Block(caller_, from_stream_);
  ASSERT_OK(Memset(caller_, {from_}, 7, 1, {from_stream_}));
  ASSERT_OK(RunCopyPlan(caller_, run_));
  EXPECT_FALSE(Must(QueryEvent(caller_, Must(RecordEvent(caller_, to_stream_)), false)));
  gate_.Open();
  EXPECT_TRUE(SameBytes(Read({to_}, to_stream_), Filled(kBytes, 7)));
}

TEST_F(OrderTest, ARunComesBeforeTheLaterWorkOfAllItsStreams) {
  ASSERT_OK(Memset(caller_, {from_}, 7, 1, {.wait = true}));
  gate_.Block(caller_, to_stream_);
  ASSERT_OK(RunCopyPlan(caller_, run_));
  ASSERT_OK(Memset(caller_, {from_}, 8, 1, {from_stream_}));
  EXPECT_FALSE(Must(QueryEvent(caller_, Must(RecordEvent(caller_, from_stream_)), false)));
  gate_.Open();
  EXPECT_TRUE(SameBytes(Read({to_}, from_stream_), Filled(kBytes, 7)));
}

TEST_F(OrderTest, AQueuedRunOutlivesItsPlanAndItsSource) {
  ASSERT_OK(Memset(caller_, {from_}, 7, 1, {.wait = true}));
  gate_.Block(caller_, to_stream_);
  ASSERT_OK(RunCopyPlan(caller_, run_));
  ASSERT_OK(caller_.Remove<Plan>(plan_.id));
  ASSERT_OK(caller_.Remove<View>(from_));
  ASSERT_OK(Memset(caller_, {Allocate(kBytes, last_)}, 8, 1, {.wait = true}));
  gate_.Open();
  EXPECT_TRUE(SameBytes(Read({to_}, to_stream_), Filled(kBytes, 7)));
}

TEST_F(OrderTest, WhoeverSealsAStorageWaitsForItsRuns) {
  const std::shared_ptr<Storage> storage = Must(caller_.Find<View>(to_)).storage();
  ASSERT_OK(Synchronize(caller_, {}));
  gate_.Block(caller_, to_stream_);
  ASSERT_OK(RunCopyPlan(caller_, run_));
  ASSERT_OK(storage->Seal());
  const auto give_up = [] { return Error(Reason::kTimeout, "still waiting"); };
  EXPECT_FAILS(kTimeout, "still waiting", storage->AwaitWrites(give_up));
  EXPECT_FAILS(kReadOnly, "published", RunCopyPlan(caller_, run_));
}

TEST_F(OrderTest, QueuedRunsShareOneWorkspace) {
  if (!OnGpus()) GTEST_SKIP() << "CPU devices need no workspace between them";
  constexpr std::int64_t kWide = 1024;
  const CreatedPlan plan =
      Must(CreateCopyPlan(caller_, Permutation(2, {kWide, kWide}, {0, 1}, first_, last_)));
  const std::string to = Allocate(2 * kMiB, first_);
  const std::string from = Allocate(2 * kMiB, last_);
  const std::uint64_t before = engine_->GetUsage().reserved_bytes;
  gate_.Block(caller_, to_stream_);
  for (int i = 0; i < 20; ++i) {
    ASSERT_OK(RunCopyPlan(caller_, {plan.id, {{to}}, {{from}}, {to_stream_, from_stream_}}));
  }
  EXPECT_EQ(engine_->GetUsage().reserved_bytes - before,
            plan.info.host_workspace_bytes + plan.info.workspace_bytes.at(first_));
  // Whoever runs out of memory does not wait for the workspace, which later runs may keep for ever.
  const auto give_up = [] { return Error(Reason::kTimeout, "still waiting"); };
  const std::shared_ptr<BlockPool> pool = Must(engine_->pools().FindPool(first_, /*pinned=*/false));
  EXPECT_TRUE(Eventually([&] { return pool->Reclaim(give_up).ok(); }));
  gate_.Open();
  EXPECT_TRUE(Eventually([&] { return engine_->GetUsage().reserved_bytes == before; }));
}

TEST_F(OrderTest, ThreadsRunOnePlanIntoTheSameStoragesInAnyOrder) {
  CopySpec spec = Permutation(1, {kSide, kSide}, {1, 0}, first_, last_);
  spec.destination.devices.push_back(first_);
  spec.destination.replicas = 2;
  const std::string plan = Must(CreateCopyPlan(caller_, spec)).id;
  const std::array<std::string, 2> targets = {to_, Allocate(kBytes, first_)};
  ASSERT_OK(Memset(caller_, {from_}, 7, 1, {.wait = true}));
  const auto work = [&](int side) {
    Caller caller(*engine_, *actor_.lease, Uninterrupted);
    for (int i = 0; i < 100; ++i) {
      EXPECT_OK(RunCopyPlan(caller, {plan, {{targets[side]}, {targets[1 - side]}}, {{from_}}}));
    }
  };
  {
    const std::jthread other(work, 1);
    work(0);
  }
  for (const std::string& target : targets) {
    EXPECT_TRUE(SameBytes(Read({target}), Filled(kBytes, 7)));
  }
}

}  // namespace
}  // namespace gpumemd::server
