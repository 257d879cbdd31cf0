// The environment in which the suites run on lavapipe does end a process for a missing barrier.

#include <csignal>

#include "server/device/block.h"
#include "server/device/vulkan/context.h"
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
  const VkCommandPoolCreateInfo pool_info{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                          .queueFamilyIndex = gpu.queue_family};
  Object<VkCommandPool, &Instance::DestroyCommandPool> pool(context);
  ASSERT_OK(pool.Create(&Instance::CreateCommandPool, pool_info, "creating a pool"));
  const VkCommandBufferAllocateInfo one{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                        .commandPool = pool.get(),
                                        .commandBufferCount = 1};
  const VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  VkQueue queue = nullptr;
  instance->GetDeviceQueue(context->device(), gpu.queue_family, 0, &queue);
  for (int submission = 0; submission < (in_one_submission ? 1 : 2); ++submission) {
    VkCommandBuffer commands = nullptr;
    instance->AllocateCommandBuffers(context->device(), &one, &commands);
    instance->BeginCommandBuffer(commands, &begin);
    for (int write = 0; write < (in_one_submission ? 2 : 1); ++write) {
      instance->CmdFillBuffer(commands, segment->buffer(), 0, 64, 0);
    }
    instance->EndCommandBuffer(commands);
    const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                            .commandBufferCount = 1,
                            .pCommandBuffers = &commands};
    instance->QueueSubmit(queue, 1, &info, VK_NULL_HANDLE);
  }
  instance->QueueWaitIdle(queue);
}

TEST(ValidationDeathTest, AHazardEndsTheProcess) {
  for (const bool in_one_submission : {true, false}) {
    EXPECT_EXIT(MakeHazard(in_one_submission), testing::KilledBySignal(SIGTRAP),
                "WRITE.AFTER.WRITE");
  }
}

}  // namespace
}  // namespace gpumemd::server::vulkan
