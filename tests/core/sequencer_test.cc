#include "server/leases/sequencer.h"

#include <future>

#include "server/leases/id.h"
#include "tests/support/testing.h"

namespace gpumemd::server {
namespace {

class SequencerTest : public testing::Test {
 protected:
  auto Begin(std::string_view text) {
    return sequencer_.Begin(Must(Sequence::Parse(text)), "call", Uninterrupted);
  }
  Sequencer sequencer_;
};

TEST_F(SequencerTest, ADuplicateJoinsTheOriginal) {
  auto original = Must(Begin("1"));
  auto duplicate = std::async(std::launch::async, [this] { return Must(Begin("1"))->outcome(); });
  EXPECT_EQ(duplicate.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  original->Keep(std::any(42));
  original.reset();
  EXPECT_EQ(std::any_cast<int>(Must(duplicate.get().value())), 42);
}

TEST_F(SequencerTest, OnlyAwaitedCallsMayArriveLate) {
  ASSERT_OK(Begin("5 2"));
  EXPECT_FAILS(kAbandoned, "call 3", Begin("3 2"));
  EXPECT_OK(Begin("2"));
  ASSERT_OK(Begin("6"));
  EXPECT_FAILS(kAbandoned, "call 2", Begin("2"));
  EXPECT_FAILS(kInvalidArgument, "another kind", sequencer_.Begin({6}, "other", Uninterrupted));
}

TEST_F(SequencerTest, ALaterCallStopsAnAbandonedOneAndWaitsForIt) {
  auto abandoned = Must(Begin("1"));
  auto later = std::async(std::launch::async, [this] { return Begin("2").status(); });
  ASSERT_TRUE(Eventually([&] { return abandoned->abandoned().stop_requested(); }));
  EXPECT_EQ(later.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  abandoned.reset();
  EXPECT_OK(later.get());
}

TEST(IdTest, ParsesWhatItPrintsAndNoOtherDigit) {
  const Id id{Id::Kind::kHandle, 0x0123456789abcdef, 0xfedcba9876543210,
              absl::MakeUint128(1, ~0ULL)};
  const std::string text = id.ToString();
  EXPECT_EQ(Must(Id::Parse(text, id.kind, id.instance)).ToString(), text);
  for (std::size_t place = 18; place < text.size(); ++place) {
    for (int byte = 0; byte < 256; ++byte) {
      std::string changed = text;
      changed[place] = static_cast<char>(byte);
      const auto parsed = Id::Parse(changed, id.kind, id.instance);
      ASSERT_EQ(parsed.ok(), (byte >= '0' && byte <= '9') || (byte >= 'a' && byte <= 'f'));
      ASSERT_TRUE(!parsed.ok() || parsed->ToString() == changed);
    }
  }
}

}  // namespace
}  // namespace gpumemd::server
