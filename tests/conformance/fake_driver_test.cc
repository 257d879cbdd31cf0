// What only the fake driver can show: several GPUs, work held at will, and injected errors.

#include <cuda.h>

#include <filesystem>
#include <future>

#include "tests/conformance/fixture.h"
#include "tests/fake_cuda/control.h"

namespace gpumemd {
namespace {

constexpr int kHeld = 0xB1;

class FakeDriverTest : public ConformanceTest {
 protected:
  void SetUp() override {
    if (!fake()) GTEST_SKIP() << "needs the fake CUDA driver";
    control_ = fake_cuda::MapControl(path_, /*create=*/true);
    ASSERT_NE(control_, nullptr);
    ConformanceTest::SetUp();
  }
  void TearDown() override {
    if (control_ != nullptr) Resume();
    ConformanceTest::TearDown();
    std::filesystem::remove(path_);
  }
  TestDaemonOptions daemon_options() const override { return With({}); }

  TestDaemonOptions With(std::vector<std::string> arguments, std::string backend = {}) const {
    return {.backend = std::move(backend),
            .arguments = std::move(arguments),
            .environment = {{fake_cuda::kControlVariable, path_}}};
  }

  // Stops a stream until Resume.
  void Hold(const Stream* stream = nullptr) const {
    control_->held_value = kHeld;
    ASSERT_OK(Allocate(1).Memset(kHeld, {.stream = stream}));
  }
  void Resume() const { control_->held_value = fake_cuda::Control::kNothing; }

  const std::string path_ = fmt::format("{}fake-cuda-{}", testing::TempDir(), ::getpid());
  fake_cuda::Control* control_ = nullptr;
};

TEST_F(FakeDriverTest, EachFigureComesFromTheDriver) {
  const DeviceInfo device = Must(client().ListDevices()).at(1);
  EXPECT_EQ(device.name, "Fake GPU");
  EXPECT_EQ(device.uuid, "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1");
  EXPECT_EQ(device.total_bytes, fake_cuda::kDeviceBytes);
  EXPECT_EQ(device.compute_capability_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  EXPECT_EQ(device.compute_capability_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  EXPECT_EQ(device.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  EXPECT_EQ(device.warp_size, CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  EXPECT_EQ(device.threads_per_block, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  EXPECT_EQ(device.threads_per_multiprocessor, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  EXPECT_EQ(device.blocks_per_multiprocessor, CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR);
  EXPECT_EQ(device.registers_per_multiprocessor,
            CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR);
  EXPECT_EQ(device.shared_bytes_per_multiprocessor,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
}

TEST_F(FakeDriverTest, OnlySelectedDevicesGetAContext) {
  control_->context_mask = 0;
  const auto second =
      Must(TestDaemon::Start(With({"--devices=2,GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"})));
  const Client other = Must(Client::Connect(second->address()));
  EXPECT_EQ(Must(other.Upload(Filled(kMiB, 1))).device(), "cuda:2");
  EXPECT_FAILS(kUnknownDevice, "cuda:2, cuda:1, cpu:0", other.Allocate(1, {"cuda:0"}));
  EXPECT_EQ(control_->context_mask, 0b110);
  EXPECT_FAILS(kUnreachable, "no device \"cuda:7\"",
               TestDaemon::Start(With({"--devices=7"}, "auto")));
}

TEST_F(FakeDriverTest, WithoutAGpuAutoSaysWhyAndCudaRefuses) {
  control_->device_count = 0;
  TestDaemonOptions options = With({}, "auto");
  options.environment["CUDA_VISIBLE_DEVICES"] = "";  // This host may have a real one.
  const auto automatic = Must(TestDaemon::Start(options));
  const DaemonInfo info = Must(Client::Connect(automatic->address())).info();
  EXPECT_EQ(info.backend, "cpu");
  EXPECT_NE(info.backend_reason.find("CUDA_ERROR_NO_DEVICE"), std::string::npos);
  EXPECT_NE(automatic->log().find(info.backend_reason), std::string::npos);
  EXPECT_FAILS(kUnreachable, "CUDA_ERROR_NO_DEVICE", TestDaemon::Start(With({}, "cuda")));
}

TEST_F(FakeDriverTest, PeersCopyDirectlyAndOthersThroughTheHost) {
  const Buffer source = Must(client().Upload(Filled(4096, 1)));
  EXPECT_TRUE(Holds(Must(source.To("cuda:2")), Filled(4096, 1)));
  EXPECT_EQ(control_->peer_copies, 0);
  EXPECT_TRUE(Holds(Must(source.To("cuda:1")), Filled(4096, 1)));
  EXPECT_EQ(control_->peer_copies, 1);
}

TEST_F(FakeDriverTest, AHeldStreamHoldsOnlyWhatDependsOnIt) {
  const Buffer buffer = Must(client().Upload(Filled(8, 1)));
  const Stream stream = Must(client().CreateStream());
  Hold(&stream);
  const Event event = Must(stream.RecordEvent());
  ASSERT_OK(buffer.Memset(2, {.wait = true}));
  EXPECT_TRUE(Holds(buffer, Filled(8, 2)));
  EXPECT_FALSE(Must(event.Query()));
  Resume();
  EXPECT_OK(event.Synchronize());
}

TEST_F(FakeDriverTest, ReleasedMemoryStaysUntilItsWorkIsDoneAndAllocateWaitsForIt) {
  const Buffer buffer = Allocate(600 * kMiB);
  Hold();
  ASSERT_OK(buffer.Memset(1, {.size = 1}));
  ASSERT_OK(buffer.Release());
  auto next = std::async([other = Connect()] { return other.Allocate(600 * kMiB).status(); });
  EXPECT_EQ(next.wait_for(std::chrono::milliseconds(300)), std::future_status::timeout);
  EXPECT_TRUE(Must(Client::CheckHealth(daemon().tcp_address())));
  Resume();
  EXPECT_OK(next.get());
  EXPECT_TRUE(Eventually([&] { return control_->device_bytes == 0; }));
}

TEST_F(FakeDriverTest, AnExportedBlockNeverReturnsToTheCache) {
  ASSERT_OK(Must(client().Upload(Filled(8, 1))).Map());
  ASSERT_TRUE(Eventually([&] { return usage().reserved_bytes == 0; }));
  const Buffer next = Allocate(8);
  EXPECT_EQ(control_->allocations, 2);
}

TEST_F(FakeDriverTest, AFailedDriverCallFailsOneOperationAndLeavesNothing) {
  const ByteVector data = RandomBytes(3 * kMiB);
  int round = 0;
  for (const char* function :
       {"cuStreamCreate", "cuEventCreate", "cuMemCreate", "cuMemAddressReserve", "cuMemMap",
        "cuMemSetAccess", "cuMemsetD8Async", "cuMemcpyAsync", "cuEventRecord"}) {
    const Client remote = ConnectTcp({.connections = 1});
    control_->FailOnce(function, CUDA_ERROR_INVALID_VALUE);
    // A new size and device each time, so that no cached block or event serves.
    ++round;
    const auto buffer =
        remote.Allocate(data.size() + (round * 2 * kMiB), {fmt::format("cuda:{}", round % 3)});
    absl::Status status = buffer.ok() ? buffer->Upload(data) : buffer.status();
    status.Update(remote.Synchronize());
    EXPECT_FAILS(kDeviceError, "CUDA_ERROR_INVALID_VALUE", status) << function;
    EXPECT_TRUE(Holds(Must(remote.Upload(data)), data)) << function;
  }
}

TEST_F(FakeDriverTest, ALaunchThatFailsInABurstIsReportedOnce) {
  const Buffer buffer = Allocate(8);
  Batch batch;
  for (int i = 0; i < 200; ++i) batch.Memset(buffer, 1);
  batch.Memset(buffer, 2, {.value_bytes = 2});
  control_->FailOnce("cuMemsetD16Async", CUDA_ERROR_INVALID_VALUE);
  // By the call or by the wait, depending on who launches it.
  const absl::Status queued = client().Run(batch).status();
  const absl::Status finished = client().Synchronize();
  EXPECT_NE(queued.ok(), finished.ok());
  EXPECT_FAILS(kDeviceError, "CUDA_ERROR_INVALID_VALUE", queued.ok() ? finished : queued);
  EXPECT_TRUE(Holds(buffer, Filled(8, 1)));
}

TEST_F(FakeDriverTest, SynchronizeReportsALateFailureOnce) {
  const Buffer buffer = Allocate(8, {"cuda:1"});
  Hold();
  ASSERT_OK(buffer.Memset(1, {.value_bytes = 4}));
  control_->FailOnce("cuMemsetD32Async", CUDA_ERROR_INVALID_VALUE);
  const Event event = Must(client().RecordEvent());
  Resume();
  EXPECT_FAILS(kDeviceError, "memset", buffer.Download());
  EXPECT_FAILS(kDeviceError, "memset", event.Synchronize());
  EXPECT_FAILS(kDeviceError, "memset", client().Synchronize());
  EXPECT_OK(client().Synchronize());
}

TEST_F(FakeDriverTest, RefusedPinningIsExplained) {
  control_->FailOnce("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_FAILS(kPinningRefused, "memlock", client().Allocate(kMiB, {.pinned = true}));
  EXPECT_FAILS(kInvalidArgument, "is a GPU", client().Allocate(1, {"cuda:0", true}));
  EXPECT_EQ(usage().reserved_bytes, 0);
}

TEST_F(FakeDriverTest, AStickyErrorFailsAllCallsAndEndsTheDaemon) {
  const Buffer buffer = Allocate(8);
  Hold();
  control_->sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
  EXPECT_FAILS(kDeviceLost, "CUDA_ERROR_ILLEGAL_ADDRESS", client().Synchronize());
  EXPECT_FALSE(Must(Client::CheckHealth(daemon().tcp_address())));
  EXPECT_FAILS(kDeviceLost, "is lost", client().Allocate(8, {"cpu"}));
  ExpectExitStatus(3);
  daemon().Wait();
}

TEST_F(FakeDriverTest, AnIdleDaemonNoticesAStickyError) {
  control_->sticky_error = CUDA_ERROR_ECC_UNCORRECTABLE;
  ExpectExitStatus(3);
  EXPECT_EQ(daemon().Wait(), 3);
}

TEST_F(FakeDriverTest, ShutdownHasADeadline) {
  Hold();
  AllowLeaks();
  ::kill(daemon().pid(), SIGTERM);
  EXPECT_EQ(daemon().Wait(std::chrono::seconds(5)), 0);
  EXPECT_NE(daemon().log().find("taking too long"), std::string::npos);
}

}  // namespace
}  // namespace gpumemd
