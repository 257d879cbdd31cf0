// Shows that the fake driver does catch what the other tests rely on it to catch.

#include "common/cuda/virtual_memory.h"
#include "tests/fake_cuda/control.h"
#include "tests/support/testing.h"

namespace gpumemd::cuda {
namespace {

// A context with a stream and mapped memory in it.
struct Gpu {
  Gpu() {
    driver.DevicePrimaryCtxRetain(&context, 0);
    driver.CtxPushCurrent(context);
    driver.StreamCreate(&stream, 0);
    memory = Must(PhysicalMemory::Create(driver, 0, 2 * kMiB, {}));
    range->Map(*memory).IgnoreError();
    range->Grant(0, true).IgnoreError();
  }
  void Fill() const { driver.MemsetD8Async(address, 1, 8, stream); }
  void Free() {
    range.reset();
    memory.reset();
  }

  const Driver& driver = *Must(Driver::Load());
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  std::unique_ptr<PhysicalMemory> memory;
  std::unique_ptr<AddressRange> range = Must(AddressRange::Reserve(driver, 2 * kMiB));
  CUdeviceptr address = ToDevicePointer(range->data());
};

void ExpectCaught(const char* message, void (*misuse)(Gpu&)) {
  const auto run = [misuse] {
    Gpu gpu;
    misuse(gpu);
    std::exit(0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(fake_cuda::kMisuseStatus), message);
}

TEST(FakeCudaDeathTest, CatchesMisuse) {
  if (std::getenv("FAKE_CUDA") == nullptr) GTEST_SKIP() << "needs the fake CUDA driver";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  ExpectCaught("wrong context", [](Gpu& gpu) {
    gpu.driver.DevicePrimaryCtxRetain(&gpu.context, 1);
    gpu.driver.CtxPushCurrent(gpu.context);
    gpu.Fill();
  });
  ExpectCaught("was freed", [](Gpu& gpu) {
    for (int i = 0; i < 10'000; ++i) gpu.Fill();
    gpu.Free();
    gpu.driver.StreamSynchronize(gpu.stream);
  });
  ExpectCaught("leaked", [](Gpu&) {});
  ExpectCaught("memory is left", [](Gpu& gpu) { gpu.driver.DevicePrimaryCtxRelease(0); });
  ExpectCaught("outlives its context", [](Gpu& gpu) {
    gpu.Free();
    gpu.driver.DevicePrimaryCtxRelease(0);
  });
}

}  // namespace
}  // namespace gpumemd::cuda
