// Many workers, one builder; and readers that follow a name from version to version.

#include <atomic>
#include <future>

#include "tests/conformance/claimant.h"
#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

using namespace std::chrono_literals;

using ClaimTest = BundleTest;

absl::StatusOr<Tensors> Build(const Client& client, int value) {
  ASSIGN_OR_RETURN(const Buffer buffer, client.Upload(Filled(64, value)));
  return Tensors{{"data", Tensor::Bytes(buffer)}};
}

template <typename T>
bool StillWaits(const std::future<T>& future) {
  return future.wait_for(150ms) == std::future_status::timeout;
}

TEST_F(ClaimTest, OfManyWorkersOneBuilds) {
  std::atomic<int> builds = 0;
  std::vector<std::future<Bundle>> workers(8);
  for (auto& worker : workers) {
    worker = std::async(std::launch::async, [&, own = Connect()] {
      return Must(own.OpenOrBuild("x", [&] { return Build(own, ++builds); }, {{{"by", "one"}}}));
    });
  }
  for (auto& worker : workers) {
    const Bundle bundle = worker.get();
    EXPECT_TRUE(Holds(Must(bundle.Find("data")).buffer, Filled(64, 1)));
    EXPECT_EQ(bundle.metadata().at("by"), "one");
  }
  EXPECT_EQ(builds, 1);
  EXPECT_EQ(usage().used_bytes, 64);
}

TEST_F(ClaimTest, OneClaimIsGrantedAndTheOthersLearnOfItsVersion) {
  const Claim first = Must(client().Claim("x"));
  EXPECT_TRUE(first.granted());
  EXPECT_FALSE(first.bundle());
  auto waiting = std::async(std::launch::async, [other = Connect()] { return other.Claim("x"); });
  const BundleInfo published = Must(Publish("x", Allocate(8)));

  const Claim second = Must(waiting.get());
  ASSERT_FALSE(second.granted());
  EXPECT_EQ(second.bundle()->version, published.version);
  EXPECT_EQ(usage().handles, 0);
  EXPECT_OK(second.Release());
  EXPECT_OK(first.Release());
  EXPECT_FAILS(kInvalidArgument, "UTF-8", client().Claim("\xff"));
}

TEST_F(ClaimTest, WhenTheBuilderIsKilledTheNextTakesOver) {
  auto first = std::make_unique<Claimant>(daemon().address(), "x");
  auto next = std::async(std::launch::async, [this] {
    return client().OpenOrBuild("x", [this] { return Build(client(), 2); });
  });
  EXPECT_TRUE(StillWaits(next));
  first.reset();
  EXPECT_TRUE(Holds(Must(Must(next.get()).Find("data")).buffer, Filled(64, 2)));
  EXPECT_TRUE(Eventually([&] { return usage().used_bytes == 64; }));
}

TEST_F(ClaimTest, AFailedBuildIsReportedAndGivesUpTheTurn) {
  EXPECT_FAILS(kBadFile, "no weights",
               client().OpenOrBuild("x", [] { return MakeError(Reason::kBadFile, "no weights"); }));
  EXPECT_TRUE(Must(Connect().Claim("x", {0ms})).granted());
}

TEST_F(ClaimTest, ABuilderThatIsOvertakenOpensWhatWasPublished) {
  const Bundle bundle = Must(client().OpenOrBuild("x", [this] {
    const Client other = Connect();
    EXPECT_OK(other.Publish("x", Must(Build(other, 1))));
    return Build(client(), 2);
  }));
  EXPECT_TRUE(Holds(Must(bundle.Find("data")).buffer, Filled(64, 1)));
}

TEST_F(ClaimTest, WaitsEndOnTimeOrWhenStoppedAndLeaveNoTurnBehind) {
  const Claim turn = Must(client().Claim("x"));
  const Client other = ConnectTcp();
  EXPECT_FAILS(kTimeout, "to build \"x\"", other.Claim("x", {20ms}));
  EXPECT_FAILS(kTimeout, "\"x\"", other.WaitForVersion("x", kAbsent, {0ms}));

  std::stop_source stop;
  const WaitOptions stoppable{.stop = stop.get_token()};
  auto claim = std::async(std::launch::async, [&] { return other.Claim("x", stoppable); });
  auto version =
      std::async(std::launch::async, [&] { return other.WaitForVersion("x", kAbsent, stoppable); });
  EXPECT_TRUE(StillWaits(claim));
  stop.request_stop();
  EXPECT_FAILS(kCancelled, "stopped", claim.get());
  EXPECT_FAILS(kCancelled, "stopped", version.get());

  ASSERT_OK(turn.Release());
  ASSERT_OK(turn.Release());
  EXPECT_TRUE(Must(Connect().Claim("x", {0ms})).granted());
}

TEST_F(ClaimTest, AWaitOutlastsTheClientsTimeoutAndEndsWithTheClient) {
  const Client waiter = Connect({.timeout = 500ms});
  auto next = std::async(std::launch::async, [&] { return waiter.WaitForVersion("x"); });
  auto never = std::async(std::launch::async, [&] { return waiter.WaitForVersion("y"); });
  EXPECT_EQ(next.wait_for(700ms), std::future_status::timeout);
  const BundleInfo published = Must(Publish("x", Allocate(8)));
  EXPECT_EQ(Must(next.get()).version, published.version);
  EXPECT_FAILS(kTimeout, std::to_string(published.version),
               waiter.WaitForVersion("x", published.version, {10ms}));
  ASSERT_OK(waiter.Close());
  EXPECT_FAILS(kLeaseEnded, "", never.get());
}

TEST_F(ClaimTest, AFollowerOfALostVersionIsGivenTheCurrentOneThoughItIsLower) {
  const std::uint64_t current = Must(Publish("x", Allocate(8))).version;
  EXPECT_EQ(Must(client().WaitForVersion("x", current + 1000, {0ms})).version, current);
}

TEST_F(ClaimTest, ReadersSeeOnlyWholeVersionsWhileTheyAreSwapped) {
  constexpr int kLast = 30;
  const auto follow = [](const Client& reader) {
    for (std::uint64_t seen = kAbsent;;) {
      const std::uint64_t announced = Must(reader.WaitForVersion("x", seen, {20s})).version;
      const Bundle bundle = Must(reader.Open("x"));
      seen = bundle.info().version;
      EXPECT_GE(seen, announced);
      const int value = std::stoi(bundle.metadata().at("value"));
      for (const auto& [name, tensor] : bundle.tensors()) {
        EXPECT_TRUE(Holds(tensor.buffer, Filled(4096, value))) << name;
      }
      if (value == kLast) return;
    }
  };
  auto local = std::async(std::launch::async, follow, Connect());
  auto remote = std::async(std::launch::async, follow, ConnectTcp());
  std::uint64_t version = kAbsent;
  for (int value = 1; value <= kLast; ++value) {
    const auto part = [&] { return Tensor::Bytes(Must(client().Upload(Filled(4096, value)))); };
    version = Must(client().Publish("x", {{"a", part()}, {"b", part()}},
                                    {{{"value", std::to_string(value)}}, version}))
                  .version;
  }
  local.get();
  remote.get();
  EXPECT_TRUE(Eventually([&] { return usage().used_bytes == 2 * 4096; }));
}

}  // namespace
}  // namespace gpumemd
