// Seeded random operations, checked against plain byte arrays.

#include <memory>

#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

class ModelTest : public ConformanceTest, public testing::WithParamInterface<int> {
 protected:
  // A buffer, and the bytes that it should hold. Views share their array.
  struct Pair {
    Buffer buffer;
    std::shared_ptr<ByteVector> storage;
    std::span<std::byte> model;
  };

  std::uint64_t UpTo(std::uint64_t most) { return random_() % (most + 1); }
  // As often tiny as large.
  std::uint64_t Size(std::uint64_t most) { return UpTo(most) >> (UpTo(1) * UpTo(20)); }
  Pair Pick() { return pairs_[UpTo(pairs_.size() - 1)]; }

  void Step(const Client& client, const std::vector<AllocateOptions>& places) {
    const std::uint64_t kind = pairs_.empty() ? 0 : UpTo(7);
    if (kind == 0) {
      const auto storage = std::make_shared<ByteVector>(Size(3 * kMiB));
      const AllocateOptions& place = places[UpTo(places.size() - 1)];
      pairs_.push_back({Must(client.Allocate(storage->size(), place)), storage, *storage});
      return;
    }
    const Pair pair = Pick();
    const std::uint64_t offset = Size(pair.model.size());
    const std::span range = pair.model.subspan(offset, Size(pair.model.size() - offset));
    if (kind == 1) {
      pairs_.push_back({Must(pair.buffer.View({offset, range.size()})), pair.storage, range});
    } else if (kind == 2) {
      const ByteVector data = RandomBytes(range.size(), random_());
      ASSERT_OK(pair.buffer.Upload(data, {offset}));
      std::ranges::copy(data, range.begin());
    } else if (kind == 3) {
      const std::uint32_t value = UpTo(255);
      ASSERT_OK(pair.buffer.Memset(value, {offset, range.size()}));
      std::ranges::fill(range, static_cast<std::byte>(value));
    } else if (kind <= 5) {
      const Pair source = kind == 4 ? pair : Pick();
      const std::uint64_t size = std::min(range.size(), source.model.size());
      const std::uint64_t from = Size(source.model.size() - size);
      ASSERT_OK(pair.buffer.CopyFrom(source.buffer, {offset, from, size}));
      if (size > 0) std::memmove(range.data(), &source.model[from], size);
    } else if (kind == 6) {
      ByteVector found(range.size());
      ASSERT_OK(pair.buffer.Download(found, {offset}));
      ASSERT_TRUE(SameBytes(found, range));
    }
    while (pairs_.size() > (kind == 7 ? 6 : 12)) {
      pairs_.erase(pairs_.begin() + static_cast<int>(UpTo(pairs_.size() - 1)));
    }
  }

  std::mt19937_64 random_{static_cast<std::uint64_t>(GetParam())};
  std::vector<Pair> pairs_;
};

TEST_P(ModelTest, RandomOperationsMatchByteArrays) {
  const Client client = GetParam() % 2 == 0 ? Connect() : ConnectTcp();
  const std::vector<AllocateOptions> places = Places();
  for (int step = 0; step < 1500; ++step) ASSERT_NO_FATAL_FAILURE(Step(client, places)) << step;
  for (const Pair& pair : std::exchange(pairs_, {})) EXPECT_TRUE(Holds(pair.buffer, pair.model));
}

INSTANTIATE_TEST_SUITE_P(Seeds, ModelTest, testing::Range(0, 4));

}  // namespace
}  // namespace gpumemd
