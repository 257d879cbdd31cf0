// Calls that the daemon carries out, and whose replies their client never gets.

#include <future>

#include "tests/conformance/fixture.h"
#include "tests/conformance/proxy.h"
#include "tests/support/scratch_folder.h"

namespace gpumemd {
namespace {

using namespace std::chrono_literals;

// The parameter is the kind of socket that the client uses.
class LostReplyTest : public BundleTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    BundleTest::SetUp();
    proxy_.emplace(daemon().tcp_address(), GetParam() == "unix" ? folder_.PathOf("s") : "");
  }
  // Its lease outlasts the test.
  Client ConnectThroughProxy(std::chrono::milliseconds timeout) const {
    return Must(Client::Connect(proxy_->address(), {.timeout = timeout, .ttl = 600s}));
  }
  bool ComesToHandles(std::uint64_t count) const {
    return Eventually([&] { return usage().handles == count; });
  }

  const ScratchFolder folder_;
  std::optional<Proxy> proxy_;
};

INSTANTIATE_TEST_SUITE_P(, LostReplyTest, testing::Values("unix", "tcp"),
                         [](const auto& info) { return info.param; });

TEST_P(LostReplyTest, WhatTimedOutCallsMadeIsGivenBackWithoutAnotherCall) {
  ASSERT_OK(Publish("x", Allocate(8)));
  const Client impatient = ConnectThroughProxy(700ms);
  const Buffer kept = Must(impatient.Allocate(8));
  Batch batch;
  batch.View(batch.Allocate(kMiB));
  const std::vector<std::function<absl::Status()>> calls = {
      [&] { return impatient.Allocate(kMiB).status(); }, [&] { return kept.View().status(); },
      [&] { return impatient.Open("x").status(); }, [&] { return impatient.Run(batch).status(); }};

  proxy_->HoldReplies(true);
  std::vector<std::future<absl::Status>> running;
  running.reserve(calls.size());
  for (const auto& call : calls) running.push_back(std::async(std::launch::async, call));
  for (auto& call : running) EXPECT_FAILS(kTimeout, "did not answer", call.get());
  proxy_->HoldReplies(false);
  EXPECT_TRUE(ComesToHandles(1));
  EXPECT_OK(kept.Memset(1));
}

TEST_P(LostReplyTest, AClaimThatIsStoppedAsItIsGrantedPassesOnAndOtherCallsGoOn) {
  const Client worker = ConnectThroughProxy(60s);
  auto bystander = std::async(std::launch::async, [&] { return worker.WaitForVersion("x"); });
  proxy_->HoldReplies(true);
  std::stop_source stop;
  auto claim =
      std::async(std::launch::async, [&] { return worker.Claim("x", {.stop = stop.get_token()}); });
  EXPECT_TRUE(Eventually([&] { return !client().Claim("x", {0ms}).ok(); }));
  stop.request_stop();
  EXPECT_FAILS(kCancelled, "stopped", claim.get());
  EXPECT_OK(client().Claim("x", {20s}));

  proxy_->HoldReplies(false);
  const BundleInfo published = Must(Publish("x", Allocate(8)));
  EXPECT_EQ(Must(bystander.get()).version, published.version);
}

using LostConnectionTest = ConformanceTest;

TEST_F(LostConnectionTest, WhatACallMadeIsGivenBackOnceTheDaemonIsInReachAgain) {
  Proxy proxy(daemon().tcp_address());
  const Client remote =
      Must(Client::Connect(proxy.address(), {.reconnect_timeout = 50ms, .ttl = 600s}));
  Batch batch;
  for (int i = 0; i < 100; ++i) batch.Allocate(10);
  proxy.Refuse(true);
  proxy.CutAfter(2000, /*from_daemon=*/true);
  EXPECT_FAILS(kUnreachable, "", remote.Run(batch).status());
  ASSERT_EQ(usage().handles, 100);
  const int refusals = proxy.refusals();
  ASSERT_TRUE(Eventually([&] { return proxy.refusals() > refusals; }));
  proxy.Refuse(false);
  EXPECT_TRUE(Eventually([&] { return usage().handles == 0; }));
}

}  // namespace
}  // namespace gpumemd
