// The checks of bounds and overlap, against sets of bytes.

#include <map>
#include <set>

#include "server/plan/layout.h"
#include "tests/plan/fixture.h"

namespace gpumemd::server {
namespace {

class OverlapTest : public PlanFixture {
 protected:
  std::int64_t Between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % (high - low + 1));
  }

  CopyLayout RandomLayout(std::uint32_t element_bytes, const std::vector<std::int64_t>& shape) {
    CopyLayout layout{.element_bytes = element_bytes, .devices = {first_}};
    for (const std::int64_t extent : shape) {
      Mode& mode = layout.modes.emplace_back(extent, Between(-12, 12));
      if (Between(0, 2) > 0) continue;
      mode = {extent, mode.stride, static_cast<std::uint32_t>(Between(1, 2)), Between(1, 3),
              Between(-20, 20)};
      layout.devices.resize(layout.devices.size() * mode.shard_count, first_);
    }
    return layout;
  }

  // Puts each shard somewhere in buffer_, and adds its bytes to `bytes`.
  std::vector<ShardHandle> Place(const CopyLayout& layout, std::multiset<std::int64_t>& bytes) {
    std::vector<ShardHandle> shards;
    for (std::size_t i = 0; i < layout.devices.size(); ++i) {
      const std::int64_t origin = Between(kBytes / 4, kBytes * 3 / 4);
      shards.push_back({buffer_, static_cast<std::uint64_t>(origin)});
      for (const std::int64_t offset : reference::OffsetsOf(layout, i)) {
        for (std::int64_t k = 0; k < layout.element_bytes; ++k) bytes.insert(origin + offset + k);
      }
    }
    return shards;
  }

  static bool Repeats(const auto& values) {
    return std::set(values.begin(), values.end()).size() < values.size();
  }

  // Checks the placement of one-shard layouts, without memory of their size.
  Overlap Search(const std::vector<Mode>& one, const std::vector<Mode>& other,
                 std::int64_t distance) {
    const auto region = [this](const std::vector<Mode>& modes, std::int64_t origin) {
      return Must(Layout::Create({4, modes, {first_}}, "source", engine_->pools(), 1))
          .RegionOf(0, 4 * origin);
    };
    return OverlapSearch().Between(region(one, 0), region(other, distance));
  }

  static constexpr std::int64_t kBytes = 400;
  std::mt19937_64 random_{1};
  const std::string buffer_ = Allocate(kBytes, first_);
};

TEST_F(OverlapTest, ExactlyTheWrongRunsAreRefused) {
  std::map<std::string, int> seen;
  for (int round = 0; round < 10'000 && !HasFailure(); ++round) {
    std::vector<std::int64_t> shape(Between(1, 3));
    for (std::int64_t& extent : shape) extent = Between(1, 5);
    const std::uint32_t element_bytes = 1U << Between(0, 2);
    std::vector<std::int32_t> labels = {0, 1, 2};
    labels.resize(shape.size());
    const CopySpec spec{RandomLayout(element_bytes, shape), labels,
                        RandomLayout(element_bytes, shape), labels};
    SCOPED_TRACE(reference::Describe(spec));

    std::multiset<std::int64_t> written;
    std::multiset<std::int64_t> read;
    const absl::Status status = Copy(spec, {.destination = Place(spec.destination, written),
                                            .source = Place(spec.source, read)});
    bool overlaps_itself = false;
    for (std::size_t i = 0; i < spec.destination.devices.size(); ++i) {
      overlaps_itself |= Repeats(reference::OffsetsOf(spec.destination, i));
    }
    if (overlaps_itself) {
      EXPECT_FAILS(kInvalidArgument, "overlaps itself", status);
      ++seen["itself"];
    } else if (std::min(*written.begin(), *read.begin()) < 0 ||
               std::max(*written.rbegin(), *read.rbegin()) >= kBytes) {
      EXPECT_FAILS(kOutOfRange, "leaves its buffer", status);
      ++seen["outside"];
    } else if (Repeats(written) ||
               std::ranges::any_of(read, [&](auto byte) { return written.contains(byte); })) {
      EXPECT_FAILS(kInvalidArgument, "they overlap", status);
      ++seen["another"];
    } else {
      EXPECT_OK(status);
      ++seen["none"];
    }
  }
  for (const char* fault : {"itself", "outside", "another", "none"}) EXPECT_GT(seen[fault], 300);
}

TEST_F(OverlapTest, SlicesOfHugeTensorsAreDecided) {
  constexpr std::int64_t kMany = 1'000'000'000;
  EXPECT_EQ(Search({{kMany, 2}}, {{kMany, 2}}, 1), Overlap::kNo);
  EXPECT_EQ(Search({{kMany, 4}}, {{kMany, 6}}, 1), Overlap::kNo);
  EXPECT_EQ(Search({{kMany, 4}}, {{kMany, 6}}, 2), Overlap::kYes);
  EXPECT_EQ(Search({{kMany, -3}}, {{kMany, 3}}, -kMany), Overlap::kNo);
  // Of a matrix with 100,000 columns: two bands of them; a row and the rest of a column; a chess
  // board's two halves.
  constexpr std::int64_t kPitch = 100'000;
  EXPECT_EQ(Search({{kMany, kPitch}, {50, 1}}, {{kMany, kPitch}, {50, 1}}, 50), Overlap::kNo);
  EXPECT_EQ(Search({{kMany, kPitch}, {50, 1}}, {{kMany, kPitch}, {50, 1}}, 49), Overlap::kYes);
  EXPECT_EQ(Search({{kPitch - 1, 1}}, {{kMany, kPitch}}, kPitch - 1), Overlap::kNo);
  const std::vector<Mode> squares = {{kMany, 2 * kPitch}, {kPitch / 2, 2}};
  EXPECT_EQ(Search(squares, squares, kPitch + 1), Overlap::kNo);
}

TEST_F(OverlapTest, ASearchThatCannotEndGivesUp) {
  // Whether two subsets of 40 large numbers have one sum.
  CopySpec spec{.destination = {.element_bytes = 1, .devices = {first_}}};
  spec.source = spec.destination;
  for (int i = 0; i < 40; ++i) {
    spec.destination.modes.push_back({2, Between(std::int64_t{1} << 50, std::int64_t{1} << 51)});
    spec.source.modes.push_back({2, 0});
    spec.destination_labels.push_back(i);
  }
  spec.source_labels = spec.destination_labels;
  EXPECT_FAILS(kUnsupported, "cannot tell whether", CreateCopyPlan(caller_, spec));
}

}  // namespace
}  // namespace gpumemd::server
