// Plans against a naive loop. All bytes around and between the elements are random sentinels.

#include <deque>
#include <map>

#include "server/operations/buffers.h"
#include "tests/plan/fixture.h"

namespace gpumemd::server {
namespace {

using reference::Permutation;

class CopyTest : public PlanFixture {
 protected:
  // A buffer that holds all shards of one device, and what it should contain.
  struct RecordStore {
    std::string handle;
    std::uint64_t capacity = 0;
    ByteVector model;
  };

  struct Slot {
    RecordStore* store;
    std::string device;
    reference::Reach reach;
    std::uint64_t origin;
  };

  std::vector<Slot> Shelve(const CopyLayout& layout, std::uint64_t alignment) {
    std::vector<Slot> slots;
    for (const reference::Reach reach : reference::ReachOf(layout)) {
      const std::string& device = layout.devices[slots.size()];
      const bool pinned = device.starts_with("cpu") && random_() % 2 == 0;
      RecordStore& store = shelves_[{device, pinned}];
      const std::uint64_t begin = RoundUp(store.model.size() + 32 + (random_() % 16), alignment);
      const std::uint64_t size = begin + reach.end - reach.begin + 32;
      const ByteVector noise = RandomBytes(size - store.model.size(), random_());
      store.model.insert(store.model.end(), noise.begin(), noise.end());
      if (size > store.capacity) {
        if (store.capacity > 0) {
          EXPECT_OK(caller_.Remove<View>(store.handle));
        }
        store.capacity = RoundUp(size, kBlockBytes);
        store.handle = Allocate(store.capacity, device, pinned);
      }
      slots.push_back({&store, device, reach, begin - reach.begin});
    }
    return slots;
  }

  // Each handle ends exactly with its shard.
  std::vector<ShardHandle> Handles(const std::vector<Slot>& slots) {
    std::vector<ShardHandle> handles;
    for (const Slot& slot : slots) {
      const Extent extent{slot.store->handle, slot.origin + slot.reach.begin,
                          slot.reach.end - slot.reach.begin};
      views_.push_back(Must(Retain(caller_, extent, /*read_only=*/false)).handle);
      handles.push_back({views_.back(), static_cast<std::uint64_t>(-slot.reach.begin)});
    }
    return handles;
  }

  static std::vector<std::byte*> Models(const std::vector<Slot>& slots) {
    std::vector<std::byte*> origins;
    origins.reserve(slots.size());
    for (const Slot& slot : slots) origins.push_back(&slot.store->model[slot.origin]);
    return origins;
  }

  void Check(const CopySpec& spec, std::uint64_t alignment = 16) {
    SCOPED_TRACE(reference::Describe(spec));
    for (auto& [key, store] : shelves_) store.model.clear();
    const std::vector<Slot> to = Shelve(spec.destination, alignment);
    const std::vector<Slot> from = Shelve(spec.source, alignment);
    const std::vector<std::byte*> sources = Models(from);
    const std::size_t cells = from.size() / spec.source.replicas;
    for (std::size_t i = cells; i < from.size(); ++i) {
      const auto [begin, end] = from[i].reach;
      std::copy(sources[i - cells] + begin, sources[i - cells] + end, sources[i] + begin);
    }
    for (const auto& [key, store] : shelves_) {
      if (!store.model.empty()) Write(store.handle, store.model);
    }
    ASSERT_OK(Copy(spec, {.destination = Handles(to), .source = Handles(from)}));
    for (const std::string& view : std::exchange(views_, {})) ASSERT_OK(caller_.Remove<View>(view));
    reference::Copy(spec, Models(to), sources);
    for (const auto& [key, store] : shelves_) {
      if (store.model.empty()) continue;
      ASSERT_TRUE(SameBytes(Read({store.handle, 0, store.model.size()}), store.model))
          << "on " << key.first;
    }
  }

  // $GPUMEMD_TEST_PERCENT scales the count. A case depends only on its seed and the devices.
  void CheckRandom(int count, const reference::Variety& variety) {
    const char* percent = std::getenv("GPUMEMD_TEST_PERCENT");
    if (percent != nullptr) count = count * std::stoi(percent) / 100;
    for (int seed = 0; seed < count && !HasFailure(); ++seed) {
      SCOPED_TRACE(fmt::format("seed {}", seed));
      random_.seed(seed);
      const CopySpec spec = reference::RandomSpec(random_, variety);
      const std::array<std::uint64_t, 4> alignments = {1, spec.source.element_bytes, 16, 16};
      Check(spec, alignments[random_() % alignments.size()]);
    }
  }

  std::mt19937_64 random_{1};
  std::map<std::pair<std::string, bool>, RecordStore> shelves_;
  std::deque<std::string> views_;
};

TEST_F(CopyTest, SmallRandomLayoutsOnOneDevice) {
  CheckRandom(1500, {.max_bytes = 16 * kKiB, .devices = {first_}});
}

TEST_F(CopyTest, RandomLayoutsOfManyTiles) {
  CheckRandom(400, {.max_bytes = 200 * kKiB, .devices = {first_}});
}

TEST_F(CopyTest, RandomShardsOnAnyDevices) {
  CheckRandom(OnFakeGpus() ? 300 : 1000,
              {.max_bytes = 8 * kKiB, .devices = devices_, .blocks = true});
}

TEST_F(CopyTest, NarrowModesAndCommonPermutations) {
  for (const std::uint32_t bytes : {1, 2, 4, 8, 16}) {
    Check(Permutation(bytes, {256, 384}, {1, 0}, first_, first_));
    Check(Permutation(bytes, {701, 131}, {1, 0}, first_, first_));
    Check(Permutation(bytes, {2, 64, 160, 3}, {0, 3, 1, 2}, first_, first_));
    Check(Permutation(bytes, {2, 3, 64, 160}, {0, 2, 3, 1}, first_, first_));
    Check(Permutation(bytes, {101, 67, 3}, {1, 0, 2}, first_, first_));
    Check(Permutation(bytes, {2, 16, 8, 128}, {0, 2, 1, 3}, first_, first_));
    Check(Permutation(bytes, {6, 6, 6, 6, 6, 6}, {5, 3, 1, 4, 2, 0}, first_, first_));
  }
}

TEST_F(CopyTest, ManyModes) {
  std::vector<std::int64_t> shape(64, 1);
  std::vector<std::int32_t> reversed;
  for (int i = 63; i >= 0; --i) {
    if (i % 7 < 2) shape[i] = 2;
    reversed.push_back(i);
  }
  Check(Permutation(1, shape, reversed, first_, first_));
}

TEST_F(CopyTest, CopiesLargerThanTheirWorkspace) {
  Check(Permutation(16, {1201, 1001}, {1, 0}, first_, "cpu:0"), 1);
  Check(Permutation(16, {1201, 1001}, {1, 0}, "cpu:1", first_));
}

TEST_F(CopyTest, BlocksOfUnrelatedSizesAreRelayed) {
  // 36 MB, in blocks of 31 by 31 over 2 by 2 shards, to blocks of 32 by 32 over 1 by 3.
  const CopySpec spec{
      {16, {{1501, 512, 1, 32, 32 * 512}, {1503, 1, 3, 32, 32}}, {first_, devices_[1], first_}},
      {0, 1},
      {16, {{1501, 775, 2, 31, 31 * 775}, {1503, 1, 2, 31, 31}}, {first_, first_, "cpu:1", first_}},
      {0, 1}};
  EXPECT_GT(Must(CreateCopyPlan(caller_, spec)).info.workspace_bytes[first_], 16 * kMiB);
  Check(spec);
}

TEST_F(CopyTest, MoreThanTwoToThe32Elements) {
#ifdef GPUMEMD_SANITIZED
  GTEST_SKIP() << "too slow under AddressSanitizer";
#endif
  if (OnFakeGpus()) GTEST_SKIP() << "a fake GPU has 1 GiB";
  constexpr std::int64_t kRows = 65539;
  constexpr std::int64_t kColumns = 65551;
  const ByteVector pattern = RandomBytes((3 * kRows) + (2 * kColumns));
  const std::string source = Allocate(pattern.size(), first_);
  Write(source, pattern);
  // Element (i, j) of a matrix is pattern[i * down + j * right].
  const auto check = [&](const std::string& matrix, std::int64_t rows, std::int64_t columns,
                         std::int64_t down, std::int64_t right) {
    for (std::int64_t i = rows - 1; i >= 0; i -= i > rows - 32 ? 1 : 997) {
      ByteVector row(columns);
      for (std::int64_t j = 0; j < columns; ++j) row[j] = pattern[(i * down) + (j * right)];
      const Extent extent{matrix, static_cast<std::uint64_t>(i * columns), columns};
      ASSERT_TRUE(SameBytes(Read(extent), row)) << "in row " << i;
    }
  };
  CopySpec fill = Permutation(1, {kRows, kColumns}, {0, 1}, first_, first_);
  fill.source.modes = {{kRows, 3}, {kColumns, 2}};
  const std::string matrix = Allocate(kRows * kColumns, first_);
  ASSERT_OK(Copy(fill, {.destination = {{matrix}}, .source = {{source}}}));
  check(matrix, kRows, kColumns, 3, 2);
  if (!OnGpus()) return;  // A second matrix would ask too much of a small host.
  const std::string transposed = Allocate(kRows * kColumns, first_);
  ASSERT_OK(Copy(Permutation(1, {kRows, kColumns}, {1, 0}, first_, first_),
                 {.destination = {{transposed}}, .source = {{matrix}}}));
  check(transposed, kColumns, kRows, 2, 3);
}

}  // namespace
}  // namespace gpumemd::server
