// Mappings of GPU memory, used through the driver as a client's own code would.

#include <filesystem>

#include "common/cuda/virtual_memory.h"
#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

std::ptrdiff_t OpenFiles(pid_t process) {
  return std::distance(std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", process)),
                       {});
}

class GpuMappingTest : public ConformanceTest {
 protected:
  void SetUp() override {
    ConformanceTest::SetUp();
    if (HasFatalFailure()) return;
    if (client().info().backend != "cuda") GTEST_SKIP() << "needs the CUDA backend";
    cuda_ = Must(cuda::Driver::Load());
    ASSERT_EQ(cuda_->DevicePrimaryCtxRetain(&context_, 0), CUDA_SUCCESS);
    const cuda::ScopedContext scope(*cuda_, context_);
    ASSERT_EQ(cuda_->StreamCreate(&stream_, CU_STREAM_NON_BLOCKING), CUDA_SUCCESS);
  }

  void TearDown() override {
    if (context_ != nullptr) {
      {
        const cuda::ScopedContext scope(*cuda_, context_);
        cuda_->StreamDestroy(stream_);
      }
      cuda_->DevicePrimaryCtxRelease(0);
    }
    ConformanceTest::TearDown();
  }

  // Queues a long run of this process's own work, at the end of which all bytes are `value`.
  void FillSlowly(const Mapping& mapping, int value) const {
    const cuda::ScopedContext scope(*cuda_, context_);
    for (int left = fake() ? 100 : 900; left >= 0; --left) {
      ASSERT_EQ(cuda_->MemsetD8Async(cuda::ToDevicePointer(mapping.data()),
                                     left == 0 ? value : 0xEE, mapping.size(), stream_),
                CUDA_SUCCESS);
    }
  }

  std::uint64_t size() const { return fake() ? 4 * kMiB : 256 * kMiB; }

  const cuda::Driver* cuda_ = nullptr;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
};

TEST_F(GpuMappingTest, SynchronizeWaitsForThisProcesssOwnWork) {
  const Buffer buffer = Allocate(size());
  const Buffer remote = Must(ConnectTcp().Retain(buffer.handle(), {.offset = size() - 64}));
  const Mapping mapping = Must(buffer.Map({.writable = true}));
  EXPECT_EQ(mapping.cuda_device(), 0);
  FillSlowly(mapping, 7);
  ASSERT_OK(client().Synchronize());
  EXPECT_TRUE(Holds(remote, Filled(64, 7)));
}

TEST_F(GpuMappingTest, SynchronizeWaitsForTheDaemonsWork) {
  const std::vector buffers = {Allocate(4096), Allocate(4096)};
  const auto mappings = Must(client().Map(buffers, {.writable = true}));
  Delay(client());
  ASSERT_OK(buffers[0].Memset(9));
  ASSERT_OK(client().Synchronize());
  const cuda::ScopedContext scope(*cuda_, context_);
  ASSERT_EQ(cuda_->MemcpyAsync(cuda::ToDevicePointer(mappings[1].data()),
                               cuda::ToDevicePointer(mappings[0].data()), 4096, stream_),
            CUDA_SUCCESS);
  ASSERT_OK(client().Synchronize());
  EXPECT_TRUE(Holds(buffers[1], Filled(4096, 9)));
}

TEST_F(GpuMappingTest, PublishAndUnmappingWaitForThisProcesssOwnWork) {
  const Buffer buffer = Allocate(size());
  const Buffer tail = Must(buffer.View({.offset = size() - 64}));
  {
    const Mapping mapping = Must(buffer.Map({.writable = true}));
    FillSlowly(mapping, 3);
    ASSERT_OK(client().Publish("x", {{"t", Tensor::Bytes(tail)}}, {.copy = true}));
    FillSlowly(mapping, 4);
  }
  EXPECT_TRUE(Holds(tail, Filled(64, 4)));
  EXPECT_TRUE(Holds(Must(Must(client().Open("x")).Find("t")).buffer, Filled(64, 3)));
  EXPECT_OK(client().Unpublish("x"));
}

TEST_F(GpuMappingTest, TheCallersContextStaysAsItWas) {
  const auto current_after_mapping = [this] {
    EXPECT_OK(Allocate(8).Map());
    EXPECT_OK(client().Synchronize());
    CUcontext current = nullptr;
    cuda_->CtxGetCurrent(&current);
    return current;
  };
  EXPECT_EQ(current_after_mapping(), nullptr);
  const cuda::ScopedContext scope(*cuda_, context_);
  EXPECT_EQ(current_after_mapping(), context_);
}

TEST_F(GpuMappingTest, TenThousandCyclesLeaveNothing) {
  const Buffer buffer = Allocate(4096);
  ASSERT_OK(buffer.Map());
  const std::ptrdiff_t ours = OpenFiles(::getpid());
  const std::ptrdiff_t theirs = OpenFiles(daemon().pid());
  for (int i = 0; i < 10'000; ++i) ASSERT_OK(buffer.Map());
  EXPECT_LE(OpenFiles(::getpid()), ours);
  EXPECT_LE(OpenFiles(daemon().pid()), theirs);
  ASSERT_OK(buffer.Release());
  EXPECT_TRUE(Eventually([&] { return usage().reserved_bytes == 0; }));
}

}  // namespace
}  // namespace gpumemd
