// Copy plans through the library. tests/plan covers the kernels.

#include "tests/conformance/tensor_fixture.h"

namespace gpumemd {
namespace {

class CopyPlanTest : public TensorTest {
 protected:
  TestDaemonOptions daemon_options() const override {
    return {.arguments = {"--cpu-devices=2", "--limit=plans=1"}};
  }
  // Deals seven elements out in blocks of two, over the default device and cpu:1.
  static CopySpec Deal() {
    return {{4, {{7, 1, 2, 2, 2}}, {"", "cpu:1"}}, {'i'}, {4, {{7, 1}}, {""}}, {'i'}};
  }
  Tensor Zeros(const std::string& device = {}) const {
    return Must(Tensor::Allocate(client(), Dtype::kI32, {4}, {device}));
  }
};

TEST_F(CopyPlanTest, RunsManyTimesAndOnStreams) {
  const CopyPlan plan = Must(client().CreateCopyPlan(Deal()));
  const Tensor source = Counting({8});
  const Tensor even = Zeros();
  const Tensor odd = Zeros("cpu:1");
  ASSERT_OK(plan.Run({{even.buffer}, {odd.buffer}}, {{source.buffer}}));
  EXPECT_EQ(ValuesOf(even), (Values{0, 1, 4, 5}));
  EXPECT_EQ(ValuesOf(odd), (Values{2, 3, 6, 0}));

  RunOptions options{.wait = true};
  for (const std::string& device : plan.info().devices) {
    options.streams.push_back(Must(client().CreateStream(device)));
  }
  ASSERT_EQ(options.streams.size(), 2);
  Delay(client(), &options.streams.back());
  ASSERT_OK(plan.Run({{even.buffer}, {odd.buffer}}, {{source.buffer, 4}}, options));
  EXPECT_EQ(ValuesOf(odd), (Values{3, 4, 7, 0}));
}

TEST_F(CopyPlanTest, RefusesBeforeAnyByteMoves) {
  CopySpec unequal = Deal();
  unequal.source.modes[0].extent = 6;
  EXPECT_FAILS(kInvalidArgument, "6", client().CreateCopyPlan(unequal));
  const CopyPlan plan = Must(client().CreateCopyPlan(Deal()));
  const Buffer source = Counting({7}).buffer;
  const Tensor even = Zeros();
  const Buffer odd = Zeros("cpu:1").buffer;
  EXPECT_FAILS(kInvalidArgument, "found 1", plan.Run({{even.buffer}}, {{source}}));
  EXPECT_FAILS(kInvalidArgument, "cpu:1", plan.Run({{even.buffer}, {Zeros().buffer}}, {{source}}));
  EXPECT_FAILS(kOutOfRange, "", plan.Run({{even.buffer}, {odd, 8}}, {{source}}));
  EXPECT_FAILS(kOtherLease, "", plan.Run({{even.buffer}, {odd}}, {{Must(Connect().Allocate(28))}}));
  EXPECT_EQ(ValuesOf(even), Values(4));
}

TEST_F(CopyPlanTest, ABatchMakesRunsAndReleasesPlans) {
  const Buffer source = Counting({7}).buffer;
  const Tensor odd = Zeros("cpu:1");
  Batch first;
  const Planned<CopyPlan> planned = first.CreateCopyPlan(Deal());
  first.RunCopyPlan(planned, {{first.Allocate(16)}, {odd.buffer}}, {{source}});
  const CopyPlan plan = Must(client().Run(first).Get(planned));
  EXPECT_EQ(ValuesOf(odd), (Values{2, 3, 6, 0}));

  Batch second;
  second.Release(plan);
  ASSERT_OK(client().Run(second).status());
  EXPECT_FAILS(kUnknownHandle, "", plan.Run({{Zeros().buffer}, {odd.buffer}}, {{source}}));
}

TEST_F(CopyPlanTest, PlansGoWithTheirLastCopy) {
  std::optional plan = Must(client().CreateCopyPlan(Deal()));
  std::optional copy = plan;
  plan.reset();
  EXPECT_FAILS(kLimitExceeded, "plans", client().CreateCopyPlan(Deal()));
  copy.reset();
  EXPECT_OK(client().CreateCopyPlan(Deal()));
}

TEST_F(CopyPlanTest, ReleasingAPlanEndsItForAllCopies) {
  const CopyPlan plan = Must(client().CreateCopyPlan(Deal()));
  ASSERT_OK(CopyPlan(plan).Release());
  ASSERT_OK(plan.Release());
  const Buffer source = Counting({7}).buffer;
  EXPECT_FAILS(kUnknownHandle, "plan",
               plan.Run({{Zeros().buffer}, {Zeros("cpu:1").buffer}}, {{source}}));
}

TEST_F(CopyPlanTest, LabelsThatAreLeftOutCountUp) {
  const CopyLayout square{.element_bytes = 4, .modes = {{2, 2}, {2, 1}}, .devices = {""}};
  const auto copy = [&](const CopySpec& spec) {
    const Tensor result = Zeros();
    EXPECT_OK(Must(client().CreateCopyPlan(spec)).Run({{result.buffer}}, {{Counting({4}).buffer}}));
    return ValuesOf(result);
  };
  EXPECT_EQ(copy({.destination = square, .source = square}), (Values{0, 1, 2, 3}));
  EXPECT_EQ(copy({.destination = square, .destination_labels = {1, 0}, .source = square}),
            (Values{0, 2, 1, 3}));
  EXPECT_EQ(copy({.destination = square, .source = square, .source_labels = {1, 0}}),
            (Values{0, 2, 1, 3}));
}

}  // namespace
}  // namespace gpumemd
