// Clients that outlive their daemon, or their lease.

#include <filesystem>
#include <future>

#include "gpumemd/pinned_buffer.h"
#include "tests/conformance/cancelling_server.h"
#include "tests/conformance/fixture.h"
#include "tests/conformance/mapped_reader.h"

namespace gpumemd {
namespace {

using namespace std::chrono_literals;

class RestartTest : public BundleTest {
 protected:
  void TearDown() override {
    if (started()) {
      EXPECT_OK(client().Reconnect());
    }
    BundleTest::TearDown();
  }

  BundleInfo PublishFilled(int value) const {
    return Must(Publish("x", Must(client().Upload(Filled(64, value), {.device = mappable_device(),
                                                                      .dedicated = true}))));
  }
  testing::AssertionResult Shows(const BundleMapping& mapping, int value) {
    return SameBytes(reader_.Read(Must(mapping.Find("data")), 64), Filled(64, value));
  }

  MappedReader reader_;
};

TEST_F(RestartTest, AReconnectedClientDoesAllAgainAndItsOldBuffersSayWhy) {
  const ByteVector data = RandomBytes(10 * kMiB);
  const Client remote = ConnectTcp();
  const auto pinned = Must(PinnedBuffer<std::byte>::Allocate(client(), data.size()));
  std::ranges::copy(data, pinned.begin());
  std::vector old = {Must(client().Upload(data)), Must(remote.Upload(data))};
  const std::string instance = client().info().instance;
  ASSERT_OK(client().Reconnect());
  EXPECT_TRUE(Holds(old[0], data));

  ASSERT_OK(daemon().Restart());
  for (const Client& survivor : {client(), remote}) {
    EXPECT_FAILS(kOtherDaemon, "restarted", survivor.Synchronize());
    ASSERT_OK(survivor.Reconnect());
    EXPECT_NE(survivor.info().instance, instance);
    EXPECT_TRUE(Holds(Must(survivor.Upload(pinned.span())), data));
  }
  EXPECT_EQ(client().transfer_path().kind == TransferPath::Kind::kSharedMemory, with_ring());
  for (const Buffer& buffer : old) EXPECT_FAILS(kOtherDaemon, "restarted", buffer.Download());
  old.clear();
  EXPECT_EQ(usage().used_bytes, 0);
}

TEST_F(RestartTest, ReconnectWaitsForTheDaemonButNotForEver) {
  const Client remote = ConnectTcp();
  daemon().Stop(SIGKILL);
  EXPECT_FAILS(kUnreachable, "stale", client().Reconnect(50ms));
  EXPECT_FAILS(kUnreachable, "cannot reach", remote.Reconnect(0ms));
  auto local_wait = std::async(std::launch::async, [&] { return client().Reconnect(60s); });
  auto remote_wait = std::async(std::launch::async, [&] { return remote.Reconnect(60s); });
  ASSERT_OK(daemon().Restart());
  EXPECT_OK(local_wait.get());
  EXPECT_OK(remote_wait.get());
  ASSERT_OK(remote.Close());
  EXPECT_FAILS(kLeaseEnded, "closed", remote.Reconnect());
}

TEST_F(RestartTest, ALostVersionSaysSoAndItsMappingWorksOn) {
  const std::uint64_t version = PublishFilled(1).version;
  const Client worker = Connect();
  const Bundle bundle = Must(worker.Open("x"));
  const BundleMapping mapping = Must(bundle.Map());
  ASSERT_OK(daemon().Restart());
  const std::string lost = fmt::format("version {} of \"x\" was lost", version);
  EXPECT_FAILS(kOtherDaemon, lost, mapping.Remap(bundle));
  EXPECT_FAILS(kOtherDaemon, lost, Must(bundle.Find("data")).Download());
  EXPECT_TRUE(Shows(mapping, 1));

  ASSERT_OK(client().Reconnect());
  PublishFilled(2);
  ASSERT_OK(mapping.Remap(Must(worker.Open("x"))));
  EXPECT_TRUE(Shows(mapping, 2));
}

TEST_F(RestartTest, WaitsGoOnThroughAKillAndAnUpgrade) {
  for (const int signal : {SIGKILL, SIGTERM}) {
    const auto wait = [](const Client& waiter) {
      return waiter.WaitForVersion("x", kAbsent, {60s});
    };
    auto local = std::async(std::launch::async, wait, Connect());
    auto remote = std::async(std::launch::async, wait, ConnectTcp());
    EXPECT_EQ(local.wait_for(100ms), std::future_status::timeout);
    ASSERT_OK(daemon().Restart(signal));
    ASSERT_OK(client().Reconnect());
    const std::uint64_t version = PublishFilled(1).version;
    EXPECT_EQ(Must(local.get()).version, version);
    EXPECT_EQ(Must(remote.get()).version, version);
    EXPECT_FALSE(Must(client().Unpublish("x")).keeper_updated);
  }
}

TEST_F(RestartTest, AnEndedLeaseIsReplacedOnlyOnRequest) {
  PublishFilled(1);
  const Client worker = Connect();
  const Buffer weights = Must(Must(worker.Open("x")).Find("data")).buffer;
  ASSERT_OK(client().EndLease(Must(client().ListLeases()).back().id));
  EXPECT_FAILS(kLeaseEnded, "", worker.Open("x"));
  ASSERT_OK(worker.Reconnect());
  EXPECT_TRUE(Holds(weights, Filled(64, 1)));
  EXPECT_EQ(usage().handles, 1);
}

class KeeperTest : public RestartTest {
  TestDaemonOptions daemon_options() const override {
    return {.arguments = {"--cpu-devices=2"}, .keeper = true};
  }
};

TEST_F(KeeperTest, OpenBundlesAndMappingsGoOnAcrossRestarts) {
  const BundleInfo published = PublishFilled(1);
  EXPECT_TRUE(published.kept);
  const Client remote = ConnectTcp();
  const Tensor far = Must(Must(Must(remote.Open("x")).Find("data")).Slice(0, {.step = 2}));
  const Bundle bundle = Must(client().Open("x"));
  const BundleMapping mapping = Must(bundle.Map());
  for (const int signal : {SIGKILL, SIGTERM}) {
    daemon().Stop(signal);
    EXPECT_TRUE(Shows(mapping, 1));
    ASSERT_OK(daemon().Restart());
    ASSERT_OK(mapping.Remap(bundle));
    EXPECT_TRUE(Shows(mapping, 1));
    EXPECT_EQ(Must(remote.Open("x")).info().version, published.version);
    EXPECT_TRUE(SameBytes(Must(far.Download()), Filled(32, 1)));
    EXPECT_EQ(usage().handles, 2);
  }
  EXPECT_TRUE(Must(client().Unpublish("x")).keeper_updated);
}

TEST_F(KeeperTest, AMappingCountsInLaterDaemonsUntilItIsUnmapped) {
  PublishFilled(1);
  const Client worker = Connect({.label = "worker"});
  const BundleMapping mapping = Must(Must(worker.Open("x")).Map());
  ASSERT_OK(worker.Close());
  for (const int signal : {SIGKILL, SIGTERM}) {
    ASSERT_OK(daemon().Restart(signal));
    ASSERT_OK(client().Reconnect());
    EXPECT_FAILS(kBusy, "map", client().Move("x", "cpu:1"));
    const BundleDescription held = Must(client().DescribeBundle("x"));
    ASSERT_EQ(held.holders.size(), 1);
    EXPECT_EQ(held.holders[0].label, "worker");
  }
  ASSERT_OK(mapping.Unmap());
  EXPECT_OK(client().Move("x", "cpu:1"));
}

TEST_F(KeeperTest, EachMappingFromBeforeARestartIsChargedForAsLongAsItLives) {
  std::optional first = Must(Allocate(4 * kMiB, {mappable_device()}).Map());
  std::optional second = Must(Allocate(2 * kMiB, {mappable_device()}).Map());
  ASSERT_OK(daemon().Restart());
  ASSERT_OK(client().Reconnect());
  const Mapping later = Must(Allocate(8 * kMiB, {mappable_device()}).Map());
  EXPECT_EQ(usage().used_bytes, 14 * kMiB);
  first.reset();
  EXPECT_EQ(usage().used_bytes, 10 * kMiB);
  second.reset();
  EXPECT_EQ(usage().used_bytes, 8 * kMiB);
}

TEST_F(KeeperTest, AForkedChildNeitherKeepsNorReleasesItsParentsLocks) {
  const auto has_lock_file = [] {
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code closed;
      const std::string target = std::filesystem::read_symlink(entry, closed);
      if (target.find("gpumemd-locks") != std::string::npos) return true;
    }
    return false;
  };
  std::optional mapping = Must(Allocate(64, {"cpu"}).Map());
  ASSERT_TRUE(has_lock_file());
  EXPECT_TRUE(TrueInForkedChild([&] {
    mapping.reset();
    return !has_lock_file();
  }));
  ASSERT_OK(daemon().Restart());
  ASSERT_OK(client().Reconnect());
  EXPECT_EQ(usage().used_bytes, 64);
}

TEST_F(KeeperTest, CallsThatAStoppingDaemonCancelsSaySoOrGoOn) {
  const std::uint64_t version = PublishFilled(1).version;
  const Client remote = ConnectTcp();
  const Client impatient = ConnectTcp({.reconnect_timeout = 500ms});
  const Buffer buffer = Must(remote.Allocate(8 * kMiB));
  daemon().Stop();
  std::optional<CancellingServer> stopping(daemon().tcp_address());
  EXPECT_FAILS(kShuttingDown, "is shutting down", impatient.Allocate(8));
  EXPECT_FAILS(kShuttingDown, "is shutting down", buffer.Download());

  auto open = std::async(std::launch::async, [&] { return remote.Open("x"); });
  auto wait = std::async(std::launch::async, [&] { return remote.WaitForVersion("x", kAbsent); });
  EXPECT_EQ(open.wait_for(200ms), std::future_status::timeout);
  EXPECT_EQ(wait.wait_for(0ms), std::future_status::timeout);
  stopping.reset();
  ASSERT_OK(daemon().Restart());
  EXPECT_EQ(Must(open.get()).info().version, version);
  EXPECT_EQ(Must(wait.get()).version, version);
  ASSERT_OK(client().Reconnect());
  EXPECT_OK(client().Unpublish("x"));
}

}  // namespace
}  // namespace gpumemd
