// The client when things go wrong: broken connections, a paused or restarted daemon, a fork.

#include <sys/socket.h>

#include "tests/conformance/fixture.h"
#include "tests/conformance/proxy.h"

namespace gpumemd {
namespace {

using namespace std::chrono_literals;

using ClientTest = ConformanceTest;

TEST_F(ClientTest, ACallWhoseReplyIsLostTakesEffectOnce) {
  Proxy proxy(daemon().tcp_address());
  const Client remote = Must(Client::Connect(proxy.address()));
  Batch batch;
  for (int i = 0; i < 100; ++i) batch.Allocate(10);
  proxy.CutAfter(2000, /*from_daemon=*/true);
  const BatchResult result = remote.Run(batch);
  ASSERT_OK(result.status());
  EXPECT_EQ(proxy.cuts(), 1);
  EXPECT_EQ(usage().handles, 100);
}

TEST_F(ClientTest, TransfersSurviveACutConnection) {
  Proxy proxy(daemon().tcp_address());
  const Client remote = Must(Client::Connect(proxy.address()));
  const ByteVector data = RandomBytes(32 * kMiB);
  proxy.CutAfter(10 * kMiB, /*from_daemon=*/false);
  proxy.CutAfter(10 * kMiB, /*from_daemon=*/true);
  EXPECT_TRUE(Holds(Must(remote.Upload(data)), data));
  EXPECT_EQ(proxy.cuts(), 2);
}

TEST_F(ClientTest, AnIdleClientOutlastsItsTtl) {
  const Buffer local = Must(Connect({.ttl = 200ms}).Allocate(1));
  const Buffer remote = Must(ConnectTcp({.ttl = 1000ms}).Allocate(1));
  EXPECT_FALSE(Eventually([&] { return usage().handles < 2; }, 2500ms));
}

TEST_F(ClientTest, AVanishedRemoteClientLosesItsMemory) {
  auto proxy = std::make_unique<Proxy>(daemon().tcp_address());
  const Client remote =
      Must(Client::Connect(proxy->address(), {.reconnect_timeout = 100ms, .ttl = 500ms}));
  const Buffer buffer = Must(remote.Allocate(kMiB));
  proxy.reset();
  EXPECT_TRUE(Eventually([&] { return usage().used_bytes == 0; }, 2000ms));
  EXPECT_FAILS(kUnreachable, "cannot reach gpumemd at 127.0.0.1", buffer.Memset(0));
}

TEST_F(ClientTest, CallsToAPausedDaemonTimeOutAndTheClientRecovers) {
  const ByteVector data = RandomBytes(4 * kMiB);
  for (const bool shared_memory : {true, false}) {
    const Client impatient = Connect({.timeout = 1000ms, .shared_memory = shared_memory});
    const Buffer buffer = Must(impatient.Upload(data));
    PauseDaemon();
    EXPECT_FAILS(kTimeout, "", buffer.Upload(Filled(data.size(), 1)));
    EXPECT_FAILS(kTimeout, "did not answer", buffer.Memset(2));
    ResumeDaemon();
    // The abandoned calls, wherever they are, cannot land after this one.
    ASSERT_OK(buffer.Upload(data));
    EXPECT_TRUE(Holds(buffer, data));
  }
}

TEST_F(ClientTest, CloseMayRaceDestructors) {
  for (int round = 0; round < 20; ++round) {
    const Client closing = Connect();
    std::vector<Buffer> buffers(20, Must(closing.Allocate(8)));
    for (Buffer& buffer : buffers) buffer = Must(buffer.View());
    const std::jthread destroyer([&buffers] { buffers.clear(); });
    EXPECT_OK(closing.Close());
  }
  EXPECT_EQ(usage().handles, 0);
}

TEST_F(ClientTest, ARestartIsRecognised) {
  const Client remote = ConnectTcp();
  const Buffer buffer = Must(remote.Allocate(8));
  ExpectExitStatus(128 + SIGKILL);
  daemon().Stop(SIGKILL);
  EXPECT_FAILS(kUnreachable, "stale", client().Allocate(8));
  const auto next = Must(TestDaemon::Start({.arguments = {"--listen=" + daemon().tcp_address()}}));
  EXPECT_FAILS(kOtherDaemon, "restarted", buffer.Download());
}

TEST_F(ClientTest, AForkedChildFailsAtOnceAndSparesItsParentsMemory) {
  std::optional<Buffer> buffer = Must(client().Upload(Filled(8, 1), {"cpu"}));
  std::optional<Mapping> mapping = Must(buffer->Map());
  EXPECT_TRUE(TrueInForkedChild([&] {
    const bool refused = ReasonOf(buffer->Memset(2)) == Reason::kForked;
    buffer.reset();
    mapping.reset();
    return refused;
  }));
  EXPECT_TRUE(Holds(*buffer, Filled(8, 1)));
  buffer.reset();
  EXPECT_EQ(usage().used_bytes, 8);
}

TEST_F(ClientTest, AForkedChildKeepsNoConnectionToTheDaemon) {
  const Buffer buffer = Allocate(8, {"cpu"});
  const Mapping mapping = Must(buffer.Map());
  const auto connections = [daemon = daemon().pid()] {
    int count = 0;
    for (int descriptor = 0; descriptor < 1024; ++descriptor) {
      ucred peer{};
      socklen_t size = sizeof peer;
      ::getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size);
      count += peer.pid == daemon ? 1 : 0;
    }
    return count;
  };
  ASSERT_GE(connections(), 2);
  EXPECT_TRUE(TrueInForkedChild([&] { return connections() == 0; }));
}

class SmallDaemonTest : public ConformanceTest {
  TestDaemonOptions daemon_options() const override { return {.memory_limit = 64 * kMiB}; }
};

TEST_F(SmallDaemonTest, WhatWasDroppedDuringACutIsFreeForTheNextCall) {
  Proxy proxy(daemon().tcp_address());
  const Client remote = Must(Client::Connect(proxy.address(), {.ttl = 600s}));
  std::optional buffer = Must(remote.Allocate(48 * kMiB));
  proxy.Refuse(true);
  proxy.CutAfter(0, /*from_daemon=*/false);
  buffer.reset();
  ASSERT_EQ(usage().handles, 1);
  proxy.Refuse(false);
  EXPECT_OK(remote.Allocate(48 * kMiB));
}

}  // namespace
}  // namespace gpumemd
