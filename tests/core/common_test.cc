#include <filesystem>
#include <fstream>

#include "common/base/address.h"
#include "common/base/host.h"
#include "common/chunk.h"
#include "gpumemd/tensor_layout.h"
#include "tests/support/testing.h"

namespace gpumemd {
namespace {

TEST(SizeTest, ReadsWhatPeopleType) {
  for (const auto& [text, size] :
       std::map<std::string, std::uint64_t>{{"0", 0},
                                            {"4096 B", 4096},
                                            {"512MiB", 512 * kMiB},
                                            {"2G", 2 * kGiB},
                                            {"2Gi", 2 * kGiB},
                                            {" 1.5 gb ", 1'500'000'000}}) {
    EXPECT_EQ(Must(ParseSize(text)), size) << text;
  }
  for (const char* text : {"", "GiB", "-1G", "1.5", "1,5G", "1 GiBs", "nan", "inf G", "0x10"}) {
    EXPECT_FAILS(kInvalidArgument, "is not a size", ParseSize(text)) << text;
  }
  EXPECT_FAILS(kInvalidArgument, "too large", ParseSize("99999999T"));
  EXPECT_EQ(FormatSize(1536 * kMiB), "1.50 GiB");
}

TEST(AddressTest, ReadsBothKinds) {
  EXPECT_EQ(Must(Address::Parse("unix:///run/a b")).path(), "/run/a b");
  EXPECT_EQ(Must(Address::Parse("/run/a")).ToString(), "unix:/run/a");
  EXPECT_EQ(Must(Address::Parse("[::1]:80")).host(), "::1");
  for (const char* text :
       {"unix:", "host", ":80", "host:", "host:65536", "::1:80", "http://a:80"}) {
    EXPECT_FAILS(kInvalidArgument, "unix:PATH or HOST:PORT", Address::Parse(text)) << text;
  }
}

TEST(AddressTest, KnowsLoopbackWithoutResolvingNames) {
  for (const char* text : {"127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "LocalHost:1"}) {
    EXPECT_TRUE(Must(Address::Parse(text)).is_loopback()) << text;
  }
  for (const char* text : {"0.0.0.0:1", "128.0.0.1:1", "[::]:1", "127.0.0.1.example:1", "/run/a"}) {
    EXPECT_FALSE(Must(Address::Parse(text)).is_loopback()) << text;
  }
}

TEST(QuoteTest, KeepsMessagesPrintableAndValid) {
  EXPECT_EQ(Quote("é\n"), "\"é\\n\"");
  EXPECT_EQ(Quote("\xff"), "\"\\xff\"");
  std::string accents = "x";
  for (int i = 0; i < 200; ++i) accents += "é";
  EXPECT_OK(ExpectUtf8("it", Quote(accents)));
  for (const char* text : {"\xC0\x80", "\xED\xA0\x80", "\xE2\x82", "\x80"}) {
    EXPECT_FAILS(kInvalidArgument, "not UTF-8", ExpectUtf8("it", text));
  }
}

TEST(TensorLayoutTest, KnowsTheBytesThatItReaches) {
  const TensorLayout reversed = Must(TensorLayout::Make(Dtype::kF32, {2, 3}, {3, -1}, 16));
  EXPECT_EQ(reversed.begin_byte(), 8);
  EXPECT_EQ(reversed.end_byte(), 32);
  EXPECT_FALSE(reversed.contiguous());
  EXPECT_EQ(Must(TensorLayout::Make(Dtype::kI64, {})).end_byte(), 8);
  EXPECT_EQ(Must(TensorLayout::Make(Dtype::kI64, {5, 0})).end_byte(), 0);
  EXPECT_EQ(Must(TensorLayout::Make(Dtype::kF6E2M3, {4})).end_byte(), 3);
}

TEST(TensorLayoutTest, RefusesWhatCannotExist) {
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  EXPECT_FAILS(kInvalidArgument, "negative", TensorLayout::Make(Dtype::kU8, {-1}));
  EXPECT_FAILS(kInvalidArgument, "too large", TensorLayout::Make(Dtype::kU8, {kHuge, kHuge}));
  EXPECT_FAILS(kInvalidArgument, "expected 2 strides", TensorLayout::Make(Dtype::kU8, {1, 1}, {1}));
  EXPECT_FAILS(kOutOfRange, "overflow", TensorLayout::Make(Dtype::kU8, {3}, {kHuge}));
  EXPECT_FAILS(kOutOfRange, "below", TensorLayout::Make(Dtype::kU8, {3}, {-1}, 1));
  EXPECT_FAILS(kInvalidArgument, "whole bytes", TensorLayout::Make(Dtype::kF4, {3}));
  EXPECT_FAILS(kInvalidArgument, "contiguous", TensorLayout::Make(Dtype::kF4, {2}, {2}));
}

TEST(ChunkTest, SplitsAMessageWhereverItIsCut) {
  const std::string others = "\x0A\x02hi\x18\x96\x01\x25wxyz";
  const std::string payload(200, 'p');
  const std::string message = "\x12\x03old" + PayloadPrefix(2, payload.size()) + payload + others;
  const Bytes bytes = std::as_bytes(std::span(message));
  for (std::size_t cut = 0; cut <= bytes.size(); ++cut) {
    const Chunk chunk = Must(SplitChunk(std::vector{bytes.first(cut), bytes.subspan(cut)}, 2));
    std::string found;
    for (const Bytes piece : chunk.payload) {
      found.append(reinterpret_cast<const char*>(piece.data()), piece.size());
    }
    EXPECT_EQ(found, payload);
    EXPECT_EQ(chunk.other_fields, others);
  }
  for (const std::size_t size : {1UL, 7UL, 100UL, bytes.size() - 1}) {
    EXPECT_FAILS(kInvalidArgument, "protobuf", SplitChunk(std::vector{bytes.first(size)}, 2));
  }
}

TEST(HostTest, ObeysTheLimitsOfBothCgroupVersionsAndOfAncestors) {
  const std::filesystem::path root = fmt::format("{}host-{}", testing::TempDir(), ::getpid());
  const auto write = [&root](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  };
  write("proc/self/cgroup", "0::/pod/container\n");
  write("sys/fs/cgroup/pod/container/memory.max", "max\n");
  write("sys/fs/cgroup/pod/memory.max", "4096\n");
  write("sys/fs/cgroup/pod/container/cpu.max", "50000 100000\n");
  EXPECT_EQ(HostMemoryBytes(root), 4096);
  EXPECT_EQ(AvailableCpus(root), 1);

  write("proc/self/cgroup", "4:memory:/job\n2:cpu,cpuacct:/job\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "8192\n");
  write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(HostMemoryBytes(root), 8192);
  EXPECT_EQ(AvailableCpus(root), 1);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace gpumemd
