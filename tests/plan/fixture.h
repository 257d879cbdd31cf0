// An engine with one lease: on GPUs, real or fake, if $GPUMEMD_TEST_BACKEND is "cuda" or
// "vulkan".

#pragma once

#include "server/operations/buffers.h"
#include "server/operations/plans.h"
#include "server/operations/streams.h"
#include "tests/plan/reference.h"
#include "tests/support/actor.h"

namespace gpumemd::server {

class PlanFixture : public testing::Test {
 protected:
  static BackendChoice Choice() {
    const char* variable = std::getenv("GPUMEMD_TEST_BACKEND");
    const std::string_view backend = variable != nullptr ? variable : "";
    if (backend == "vulkan") return BackendChoice::kVulkan;
    return backend == "cuda" ? BackendChoice::kCuda : BackendChoice::kCpu;
  }
  static bool OnGpus() { return Choice() != BackendChoice::kCpu; }
  static bool OnFakeGpus() { return std::getenv("FAKE_CUDA") != nullptr; }

  std::string Allocate(std::uint64_t size, std::string_view device, bool pinned = false) {
    return Must(server::Allocate(caller_, size, device, {.pinned = pinned})).handle;
  }

  void Write(const std::string& handle, Bytes data) {
    ASSERT_OK(server::Write(caller_, handle, data));
  }

  ByteVector Read(const Extent& extent, std::string_view stream = {}) {
    return Must(server::Read(caller_, extent, stream));
  }

  // Makes a plan, queues it once and destroys it.
  absl::Status Copy(const CopySpec& spec, PlanRun run) {
    ASSIGN_OR_RETURN(const CreatedPlan plan, CreateCopyPlan(caller_, spec));
    run.plan = plan.id;
    absl::Status status = RunCopyPlan(caller_, run);
    status.Update(caller_.Remove<Plan>(plan.id));
    return status;
  }

  std::vector<std::string> DeviceIds() const {
    std::vector<std::string> ids;
    for (const DeviceInfo& device : Must(engine_->pools().ListDevices())) ids.push_back(device.id);
    return ids;
  }

  void TearDown() override {
    EXPECT_OK(Synchronize(caller_, {}));
    engine_->leases().End(actor_.lease, "the test ended");
    EXPECT_TRUE(Eventually([this] { return engine_->GetUsage().reserved_bytes == 0; }));
  }

  std::unique_ptr<Engine> engine_ = Must(Engine::Create(
      Must(OpenBackend({.choice = Choice(), .cpu_devices = 2, .cpu_bytes = 10 * kGiB})),
      {.memory = {.pinned_bytes = kGiB}}));
  Actor actor_{*engine_};
  Caller& caller_ = actor_.caller;
  const std::vector<std::string> devices_ = DeviceIds();
  const std::string first_ = devices_.front();
};

}  // namespace gpumemd::server
