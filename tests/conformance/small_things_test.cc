// Small buffers and bundles share blocks, and can be mapped and remapped all the same.

#include "tests/conformance/fixture.h"
#include "tests/conformance/mapped_reader.h"
#include "tests/conformance/safetensors.h"
#include "tests/support/scratch_folder.h"

namespace gpumemd {
namespace {

class SmallThingsTest : public BundleTest {
 protected:
  // Twenty versions fill more than one block.
  static constexpr std::size_t kSize = 100'000;

  TestDaemonOptions daemon_options() const override {
    return {.model_roots = {root_.path()}, .keeper = true};
  }

  Tensor Upload(std::size_t size, int value, AllocateOptions options = {}) const {
    options.device = mappable_device();
    return Tensor::Bytes(Must(client().Upload(Filled(size, value), options)));
  }

  // `publish` makes a version of "x" whose tensors are filled with a value plus their name's
  // length. The follower sees only every third.
  void ExpectToFollow(const Client& follower, const std::function<void(int)>& publish) {
    publish(0);
    publish(1);
    const BundleMapping mapping = Must(Must(follower.Open("x")).Map());
    for (int value = 2; value < 32; ++value) {
      publish(value);
      if (value % 3 != 0) continue;
      ASSERT_OK(mapping.Remap(Must(follower.Open("x")))) << value;
      for (const auto& [name, tensor] : mapping.tensors()) {
        const std::size_t size = tensor.shape.front();
        const int expected = value + static_cast<int>(name.size());
        ASSERT_TRUE(SameBytes(reader_.Read(tensor, size), Filled(size, expected))) << name;
      }
      EXPECT_EQ(Must(client().DescribeBundle("x")).bundle.holder_count, 1);
    }
    EXPECT_LE(usage().reserved_bytes - usage().pinned_bytes, 16 * kMiB);
  }

  const ScratchFolder root_;
  MappedReader reader_;
};

TEST_F(SmallThingsTest, ManySmallBundlesFitOneBlock) {
  const std::string file = root_.Write("m.safetensors", Safetensors({{"w", Filled(32, 1)}}));
  const Client remote = ConnectTcp();
  const Tensor original = Tensor::Bytes(Must(remote.Allocate(32)));
  for (int i = 0; i < 20; ++i) {
    ASSERT_OK(remote.Publish(fmt::format("copy{}", i), {{"w", original}}, {.copy = true}));
    ASSERT_OK(remote.Load(fmt::format("sent{}", i), file, {.upload = true}));
    ASSERT_OK(remote.Load(fmt::format("read{}", i), file));
  }
  EXPECT_LE(usage().reserved_bytes, 4 * kMiB);  // The original has the other.
}

TEST_F(SmallThingsTest, ManyMappedBuffersFitOneBlock) {
  std::vector<Mapping> mappings;
  mappings.reserve(40);
  for (int i = 0; i < 40; ++i) mappings.push_back(Must(Upload(4096, i).buffer.Map()));
  EXPECT_EQ(usage().reserved_bytes, 2 * kMiB);
  mappings.erase(mappings.begin(), mappings.end() - 1);
  const MappedTensor last{.data = mappings[0].data(), .cuda_device = mappings[0].cuda_device()};
  EXPECT_TRUE(SameBytes(reader_.Read(last, 4096), Filled(4096, 39)));
}

TEST_F(SmallThingsTest, CopiesRemapWhereverInItsBlockEachVersionLies) {
  ExpectToFollow(Connect(), [this](int value) {
    Must(client().Publish("x", {{"a", Upload(kSize, value + 1)}, {"bb", Upload(7, value + 2)}},
                          {.copy = true}));
  });
}

TEST_F(SmallThingsTest, LoadsRemapWhereverInItsBlockEachVersionLies) {
  ExpectToFollow(client(), [this](int value) {
    const NamedBytes model = {{"a", Filled(kSize, value + 1)}, {"bb", Filled(7, value + 2)}};
    Must(client().Load("x", root_.Write("m.safetensors", Safetensors(model)),
                       {.device = mappable_device(), .upload = value % 2 == 0}));
  });
}

TEST_F(SmallThingsTest, BuffersThatShareABlockRemapBesideLargeAndDedicatedOnes) {
  for (const Client& follower : {client(), Connect()}) {
    ExpectToFollow(follower, [this](int value) {
      const Tensor first = Upload(kSize, value + 1);
      Must(client().Publish("x", {{"a", first},
                                  {"b", Must(first.Slice(0, {.start = 1000}))},
                                  {"cc", Upload(kMiB + 1, value + 2)},
                                  {"ddd", Upload(kSize, value + 3)},
                                  {"eeee", Upload(5, value + 4, {.dedicated = true})},
                                  {"fffff", Upload(300, value + 5)}}));
    });
  }
}

TEST_F(SmallThingsTest, UploadsOfEverySmallShapeSpareTheirNeighbours) {
  const ByteVector data = RandomBytes(33 * kKiB);
  const Buffer buffer = Allocate(data.size());
  // Twice, as a client's first transfers travel inside their calls.
  for (const std::uint64_t offset : {1, 256}) {
    for (const std::uint64_t size : {1, 2, 3, 4, 5, 255, 4095, 4096, 24577, 32767, 32768}) {
      ByteVector expected = Filled(data.size(), 0xEE);
      std::copy_n(data.data(), size, &expected[offset]);
      ASSERT_OK(buffer.Memset(0xEE));
      ASSERT_OK(buffer.Upload(std::span(data).first(size), {.offset = offset}));
      EXPECT_TRUE(Holds(buffer, expected)) << size << " bytes at " << offset;
    }
  }
}

TEST_F(SmallThingsTest, ABurstOfSingleCallsKeepsItsOrder) {
  constexpr std::uint64_t kCount = 1500;
  const Buffer cell = Allocate(1);
  const Buffer log = Allocate(kCount);
  const Stream other = Must(client().CreateStream());
  ByteVector expected;
  for (std::uint64_t i = 0; i < kCount; ++i) {
    ASSERT_OK(cell.Memset(i % 251));
    ASSERT_OK(log.CopyFrom(cell, {.offset = i}));
    expected.push_back(static_cast<std::byte>(i % 251));
    if (i % 500 != 499) continue;
    ASSERT_OK(other.WaitEvent(Must(client().RecordEvent())));
    ByteVector found(expected.size());
    ASSERT_OK(log.Download(found, {.stream = &other}));
    EXPECT_TRUE(SameBytes(found, expected));
  }
}

}  // namespace
}  // namespace gpumemd
