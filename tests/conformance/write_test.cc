// Publishing memory while an upload or a copy that takes several calls writes it.

#include <future>

#include "tests/conformance/fixture.h"
#include "tests/conformance/proxy.h"

namespace gpumemd {
namespace {

using namespace std::chrono_literals;

class WriteTest : public BundleTest {
 protected:
  // Whether both kinds of publishing are refused.
  bool IsBusy(const Buffer& buffer) const {
    return ReasonOf(Publish("x", buffer, {.copy = true}).status()) == Reason::kBusy &&
           ReasonOf(Publish("x", buffer).status()) == Reason::kBusy;
  }

  // Publishes copies of `buffer` while `write` fills it with one value after another.
  void ExpectNoMixture(const Buffer& buffer, const std::function<absl::Status(int)>& write) const {
    for (int value = 1; value <= 6; ++value) {
      auto writing = std::async(std::launch::async, write, value);
      do {
        const absl::Status status = Publish("x", buffer, {.copy = true}).status();
        if (ReasonOf(status) == Reason::kBusy) continue;
        ASSERT_OK(status);
        const ByteVector found = Must(Open("x").Download());
        ASSERT_TRUE(
            SameBytes(std::span(found).subspan(1), std::span(found).first(found.size() - 1)));
      } while (writing.wait_for(0ms) == std::future_status::timeout);
      ASSERT_OK(writing.get());
      ASSERT_OK(Publish("x", buffer, {.copy = true}));
    }
  }
};

TEST_F(WriteTest, AnUploadInStripesIsPublishedWholeOrNotAtAll) {
  for (const Client& writer : {Connect(), ConnectTcp({.connections = 3})}) {
    const Buffer buffer = Allocate(12 * kMiB);
    const Buffer theirs = Must(writer.Retain(buffer.handle()));
    ExpectNoMixture(buffer, [&](int value) { return theirs.Upload(Filled(theirs.size(), value)); });
  }
}

TEST_F(WriteTest, ACopyBetweenUnevenShardsIsPublishedWholeOrNotAtAll) {
  const Buffer buffer = Allocate(40 * 41 / 2);
  const Client writer = Connect();
  const Tensor whole = Tensor::Bytes(Must(writer.Retain(buffer.handle())));
  std::vector<Tensor> shards;
  for (int start = 0, size = 1; size <= 40; start += size++) {
    shards.push_back(Must(whole.Slice(0, {start, start + size})));
  }
  const ShardedTensor destination = Must(ShardedTensor::FromShards(shards, 0));
  ExpectNoMixture(buffer, [&](int value) {
    const Tensor source = Tensor::Bytes(Must(writer.Upload(Filled(buffer.size(), value))));
    return destination.CopyFrom(Must(ShardedTensor::FromShards({source}, 0)));
  });
}

TEST_F(WriteTest, AStridedUploadCannotBePublishedBetweenItsPieces) {
  constexpr std::int64_t kRow = kMiB;
  const Tensor wide = Must(Tensor::Allocate(client(), Dtype::kU8, {65, kRow + 256}));
  const Tensor view = Must(wide.Slice(1, {.stop = kRow}));
  int pauses = 0;
  ASSERT_OK(view.Upload(Filled(65 * kRow, 1), [&](std::uint64_t done, std::uint64_t total) {
    if (done == total) return;
    ++pauses;
    EXPECT_TRUE(IsBusy(wide.buffer));
  }));
  EXPECT_EQ(pauses, 1);
  EXPECT_OK(Publish("x", wide.buffer));
}

TEST_F(WriteTest, AnUploadCannotBePublishedWhileItWaitsToRetry) {
  Proxy proxy(daemon().tcp_address());
  const Client remote = Must(Client::Connect(proxy.address(), {.connections = 1}));
  const Buffer buffer = Must(client().Upload(Filled(10 * kMiB, 1)));
  const Buffer theirs = Must(remote.Retain(buffer.handle()));
  ASSERT_OK(theirs.Upload(Filled(kMiB, 1)));  // Connects.
  const ByteVector data = RandomBytes(buffer.size());
  proxy.Refuse(true);
  proxy.CutAfter(9 * kMiB, /*from_daemon=*/false);
  auto upload = std::async(std::launch::async, [&] { return theirs.Upload(data); });
  ASSERT_TRUE(Eventually([&] { return proxy.refusals() > 0; }));
  EXPECT_TRUE(IsBusy(buffer));

  proxy.Refuse(false);
  ASSERT_OK(upload.get());
  ASSERT_OK(Publish("x", buffer));
  EXPECT_TRUE(Holds(Open("x"), data));
}

TEST_F(WriteTest, AnUploadThatFailedDoesNotKeepItsMemoryFromBeingPublished) {
  Proxy proxy(daemon().tcp_address());
  const Client remote = Must(
      Client::Connect(proxy.address(), {.reconnect_timeout = 50ms, .ttl = 600s, .connections = 1}));
  const Buffer buffer = Allocate(10 * kMiB);
  const Buffer theirs = Must(remote.Retain(buffer.handle()));
  ASSERT_OK(theirs.Upload(Filled(kMiB, 1)));  // Connects.
  proxy.Refuse(true);
  proxy.CutAfter(9 * kMiB, /*from_daemon=*/false);
  EXPECT_FAILS(kUnreachable, "", theirs.Upload(Filled(buffer.size(), 2)));
  EXPECT_TRUE(Eventually([&] { return Publish("x", buffer).ok(); }));
}

}  // namespace
}  // namespace gpumemd
