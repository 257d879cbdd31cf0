// The environment in which the suites run on lavapipe does end a process for a missing barrier.

#include <csignal>

#include "server/device/vulkan/queues.h"
#include "server/device/vulkan/segment.h"
#include "tests/support/testing.h"

namespace gpumemd::server::vulkan {
namespace {

// Writes to one buffer twice, with no barrier.
void MakeHazard(bool in_one_submission) {
  const auto instance = Must(Instance::Create());
  const PhysicalDevice gpu(instance, Must(instance->PhysicalDevices()).front());
  const auto context = Must(Context::Create(gpu, std::make_shared<ErrorLatch>()));
  const auto segment =
      Segment::Allocate(context, Must(Segment::ChooseMemoryType(context)), kBlockBytes);
  ASSERT_OK(segment.status());
  Queues queues(context, nullptr);
  for (int submission = 0; submission < (in_one_submission ? 1 : 2); ++submission) {
    auto commands = Must(queues.Begin());
    for (int write = 0; write < (in_one_submission ? 2 : 1); ++write) {
      instance->CmdFillBuffer(commands->buffer, segment->buffer(), 0, 64, 0);
    }
    ASSERT_OK(queues.Submit(std::move(commands), {}).status());
  }
}

TEST(ValidationDeathTest, AHazardEndsTheProcess) {
  for (const bool in_one_submission : {true, false}) {
    EXPECT_EXIT(MakeHazard(in_one_submission), testing::KilledBySignal(SIGTRAP),
                "WRITE.AFTER.WRITE");
  }
}

}  // namespace
}  // namespace gpumemd::server::vulkan
