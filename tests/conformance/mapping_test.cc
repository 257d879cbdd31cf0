// Mappings of host memory, pinned buffers, and the transfers that are built from them.

#include <sys/mman.h>
#include <sys/socket.h>

#include <filesystem>
#include <numeric>

#include "common/base/descriptor_socket.h"
#include "gpumemd/pinned_buffer.h"
#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

using MappingTest = ConformanceTest;

std::span<std::byte> BytesOf(const Mapping& mapping) { return {mapping.data(), mapping.size()}; }

TEST_F(MappingTest, BothSidesSeeEachOthersWrites) {
  const Buffer whole = Allocate(1000, {"cpu"});
  const Buffer view = Must(whole.View({.offset = 100, .size = 50}));
  Delay(client());
  ASSERT_OK(view.Memset(1));
  const Mapping mapping = Must(view.Map({.writable = true}));
  EXPECT_FALSE(mapping.cuda_device());
  EXPECT_TRUE(SameBytes(BytesOf(mapping), Filled(50, 1)));
  std::ranges::fill(BytesOf(mapping), std::byte{2});
  EXPECT_TRUE(Holds(Must(ConnectTcp().Retain(view.handle())), Filled(50, 2)));
}

TEST_F(MappingTest, OutlivesItsBufferAndClientAndStaysCharged) {
  const Client other = Connect();
  std::optional mapping = Must(Must(other.Upload(Filled(64, 5), {"cpu"})).Map());
  ASSERT_OK(other.Close());
  EXPECT_TRUE(SameBytes(BytesOf(*mapping), Filled(64, 5)));
  EXPECT_EQ(usage().used_bytes, 64);
  EXPECT_EQ(usage().exported_bytes, 2 * kMiB);
  mapping.reset();
  EXPECT_EQ(usage().used_bytes, 0);
  EXPECT_TRUE(Eventually([&] { return usage().exported_bytes == 0; }));
}

TEST_F(MappingTest, AReadOnlyMappingCannotBeMadeWritable) {
  const Buffer buffer = Allocate(4096, {"cpu"});
  const Mapping mapping = Must(buffer.Map());
  EXPECT_NE(::mprotect(mapping.data(), 4096, PROT_READ | PROT_WRITE), 0);
  EXPECT_FAILS(kReadOnly, "writable",
               Must(buffer.View({.read_only = true})).Map({.writable = true}));
}

TEST_F(MappingTest, NothingNewIsPlacedInABlockThatAnotherLeaseHasMapped) {
  const Buffer first = Allocate(256, {"cpu"});
  const Mapping mapping = Must(Must(Connect().Retain(first.handle())).Map());
  const Buffer secret = Must(client().Upload(Filled(256, 0x5E), {"cpu"}));
  EXPECT_TRUE(SameBytes({mapping.data(), 2 * kMiB}, Filled(2 * kMiB, 0)));
  EXPECT_EQ(usage().reserved_bytes, 4 * kMiB);
}

TEST_F(MappingTest, AnIdleDescriptorConnectionThatWasHungUpIsReplaced) {
  const Buffer buffer = Must(client().Upload(Filled(8, 1), {"cpu"}));
  EXPECT_FAILS(kReadOnly, "", Must(buffer.View({.read_only = true})).Map({.writable = true}));
  int hung_up = 0;
  for (int descriptor = 0; descriptor < 1024; ++descriptor) {
    int type = 0;
    socklen_t size = sizeof type;
    ::getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &size);
    if (type != SOCK_SEQPACKET || PeerProcess(descriptor) != daemon().pid()) continue;
    ::shutdown(descriptor, SHUT_RDWR);
    ++hung_up;
  }
  ASSERT_GE(hung_up, 1);  // Rings are such connections too.
  EXPECT_TRUE(SameBytes(BytesOf(Must(buffer.Map())), Filled(8, 1)));
}

TEST_F(MappingTest, ManyBuffersMapTogether) {
  std::vector<Buffer> buffers = {Allocate(0)};
  for (int i = 1; i < 260; ++i) {
    buffers.push_back(Allocate(i % 2 == 0 ? 8 : kMiB + 1, {"cpu"}));
    ASSERT_OK(buffers.back().Memset(i % 256, {.size = 8}));
  }
  const auto mappings = Must(client().Map(buffers));
  EXPECT_EQ(mappings[0].size(), 0);
  for (int i = 1; i < 260; ++i) {
    EXPECT_TRUE(SameBytes(BytesOf(mappings[i]).first(8), Filled(8, i % 256)));
  }
}

TEST_F(MappingTest, TcpClientsAreToldWhatTheyNeed) {
  const Client remote = ConnectTcp();
  EXPECT_FAILS(kNotLocal, "local socket", Must(remote.Allocate(8)).Map());
  EXPECT_TRUE(UsesGrpc(remote, "TCP"));
  EXPECT_TRUE(UsesGrpc(Connect({.shared_memory = false}), "shared_memory is off"));
}

TEST_F(MappingTest, PinnedBuffersMoveWithoutStaging) {
  const auto source = Must(PinnedBuffer<int>::Allocate(client(), kMiB));
  const auto back = Must(PinnedBuffer<int>::Allocate(client(), kMiB));
  EXPECT_EQ(std::ranges::count(source, 0), kMiB);
  std::iota(source.begin(), source.end(), 0);
  const auto buffer = Must(TypedBuffer<int>::Allocate(client(), kMiB - 3));
  ASSERT_OK(buffer.Upload(source.span().subspan(3)));
  ASSERT_OK(buffer.Download(back.span().subspan(1, kMiB - 3)));
  EXPECT_EQ(usage().staging_bytes, 0);
  EXPECT_EQ(usage().pinned_bytes, 8 * kMiB);
  EXPECT_TRUE(std::ranges::equal(back.span().subspan(1, kMiB - 3), source.span().subspan(3)));
  EXPECT_TRUE(std::ranges::equal(Must(buffer.Download()), source.span().subspan(3)));
  EXPECT_EQ(back[0], 0);
  EXPECT_TRUE(Must(PinnedBuffer<int>::Allocate(client(), 0)).span().empty());
}

TEST_F(MappingTest, LongTransfersFromAndToOddAddressesSpareTheirNeighbours) {
  // The last stripe is shorter than a cache line in one, and ends within a page in the other.
  const ByteVector data = RandomBytes(65 * kMiB);
  for (const std::uint64_t size : {(64 * kMiB) + 5, (64 * kMiB) + 50'001}) {
    const auto sent = std::span(data).subspan(3, size);
    const Buffer buffer = Must(client().Upload(sent));
    ByteVector back(size + 100);
    ASSERT_OK(buffer.Download(std::span(back).subspan(7, size)));
    EXPECT_TRUE(SameBytes(std::span(back).first(7), Filled(7, 0)));
    EXPECT_TRUE(SameBytes(std::span(back).subspan(7, size), sent));
    EXPECT_TRUE(SameBytes(std::span(back).last(93), Filled(93, 0)));
  }
}

TEST_F(MappingTest, StagingIsTakenOnFirstNeedAndReturnedWhenIdle) {
  const Client local = ConnectWithRing();
  ASSERT_OK(local.Upload(Filled(128 * kKiB, 1)));
  EXPECT_EQ(usage().staging_bytes, 0);
  ASSERT_OK(local.Upload(Filled(64 * kMiB, 1)));
  EXPECT_GT(usage().staging_bytes, 0);
  EXPECT_LE(usage().staging_bytes, 256 * kMiB);
  EXPECT_EQ(local.transfer_path().kind, TransferPath::Kind::kSharedMemory);
  EXPECT_TRUE(Eventually([&] { return usage().pinned_bytes == 0; }));
}

TEST_F(MappingTest, TransfersFallBackWhereDescriptorsCannotPass) {
  std::filesystem::remove(daemon().address().substr(5) + ".fd");
  const Client local = ConnectWithRing();
  const ByteVector data = RandomBytes(4 * kMiB);
  const Buffer buffer = Must(local.Upload(data));
  EXPECT_TRUE(Holds(buffer, data));
  EXPECT_TRUE(UsesGrpc(local, "descriptor socket"));
  EXPECT_FAILS(kNotLocal, "share their directory", buffer.Map());
}

class PinnedLimitTest : public ConformanceTest {
  TestDaemonOptions daemon_options() const override {
    return {.arguments = {"--pinned-limit=10MiB"}};
  }
};

TEST_F(PinnedLimitTest, PinnedMemoryHasItsOwnLimitAndTransfersMakeDo) {
  const Client local = ConnectWithRing();
  const ByteVector data = RandomBytes(20 * kMiB);
  EXPECT_FAILS(kOutOfMemory, "out of pinned memory",
               PinnedBuffer<char>::Allocate(local, 11 * kMiB));
  {
    const Client other = ConnectWithRing();
    EXPECT_TRUE(Holds(Must(other.Upload(data, {"cpu"})), data));
  }
  const auto hog = Must(PinnedBuffer<char>::Allocate(local, 10 * kMiB));
  EXPECT_TRUE(Holds(Must(local.Upload(data)), data));
  EXPECT_TRUE(UsesGrpc(local, "out of pinned memory"));
}

TEST_F(PinnedLimitTest, AClientsOwnStagingMakesWayForItsPinnedBuffer) {
  const Client local = ConnectWithRing();
  ASSERT_OK(local.Upload(Filled(kMiB, 1)));
  ASSERT_GT(usage().staging_bytes, 0);
  EXPECT_OK(PinnedBuffer<char>::Allocate(local, 10 * kMiB));
}

}  // namespace
}  // namespace gpumemd
