// The conformance suite runs against the backend that $GPUMEMD_TEST_BACKEND names. With $FAKE_CUDA
// set, the CUDA driver on the library path is the fake one. With $WITHOUT_RING set, local clients
// use gRPC for all.

#pragma once

#include <sys/wait.h>

#include <cstdlib>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "gpumemd/gtest.h"
#include "tests/support/testing.h"

namespace gpumemd {

class ConformanceTest : public DaemonTest {
 protected:
  static bool fake() { return std::getenv("FAKE_CUDA") != nullptr; }
  static bool vulkan() {
    const char* backend = std::getenv("GPUMEMD_TEST_BACKEND");
    return backend != nullptr && std::string_view(backend) == "vulkan";
  }
  // The default device, unless that cannot be mapped.
  static std::string mappable_device() { return vulkan() ? "cpu" : ""; }
  static bool with_ring() { return std::getenv("WITHOUT_RING") == nullptr; }

  ClientOptions client_options() const override { return {.shared_memory = with_ring()}; }
  TestDaemonOptions daemon_options() const override { return {.arguments = {"--cpu-devices=2"}}; }

  // A clean exit also shows that neither a sanitizer nor the fake driver found a fault or a leak.
  void TearDown() override {
    DaemonTest::TearDown();
    if (started()) {
      EXPECT_EQ(daemon().Stop(), expected_exit_status_) << daemon().log();
    }
  }
  void ExpectExitStatus(int status) {
    expected_exit_status_ = status;
    AllowLeaks();
  }

  Client Connect(ClientOptions options = {}) const {
    options.shared_memory &= with_ring();
    return Must(Client::Connect(daemon().address(), options));
  }
  Client ConnectWithRing() const { return Must(Client::Connect(daemon().address())); }
  Client ConnectTcp(const ClientOptions& options = {}) const {
    return Must(Client::Connect(daemon().tcp_address(), options));
  }
  Buffer Allocate(std::uint64_t size, const AllocateOptions& options = {}) const {
    return Must(client().Allocate(size, options));
  }
  Usage usage() const { return Must(client().GetUsage()); }

  // Returns once the daemon stands still.
  void PauseDaemon() const {
    ::kill(daemon().pid(), SIGSTOP);
    siginfo_t stopped;
    ::waitid(P_PID, daemon().pid(), &stopped, WSTOPPED);
  }
  void ResumeDaemon() const { ::kill(daemon().pid(), SIGCONT); }

  // Every device, and pinned memory.
  std::vector<AllocateOptions> Places() const {
    std::vector<AllocateOptions> places = {{.device = "cpu", .pinned = true}};
    for (const DeviceInfo& device : Must(client().ListDevices())) places.push_back({device.id});
    return places;
  }

  // Keeps a stream busy for a while, so that work which wrongly overtakes it shows.
  static void Delay(const Client& client, const Stream* stream = nullptr,
                    const std::string& device = {}) {
    Batch batch;
    const auto scratch = batch.Allocate(32 * kMiB, {stream != nullptr ? stream->device() : device});
    const bool real_gpu = !fake() && !device.starts_with("cpu") &&
                          Must(client.ListDevices()).front().name.starts_with("NVIDIA");
    for (int i = 0; i < (real_gpu ? 2000 : 10); ++i) batch.Memset(scratch, 1, {.stream = stream});
    batch.Release(scratch);
    ASSERT_OK(client.Run(batch).status());
  }

 private:
  int expected_exit_status_ = 0;
};

// Unpublishes what a test leaves.
class BundleTest : public ConformanceTest {
 protected:
  void TearDown() override {
    if (started()) {
      for (const BundleInfo& info : Must(client().List())) EXPECT_OK(client().Unpublish(info.name));
    }
    ConformanceTest::TearDown();
  }

  absl::StatusOr<BundleInfo> Publish(const std::string& name, const Buffer& buffer,
                                     const PublishOptions& options = {}) const {
    return client().Publish(name, {{"data", Tensor::Bytes(buffer)}}, options);
  }
  Buffer Open(const std::string& name) const {
    return Must(Must(client().Open(name)).Find("data")).buffer;
  }
};

inline testing::AssertionResult Holds(const Buffer& buffer, std::span<const std::byte> expected) {
  return SameBytes(Must(buffer.Download()), expected);
}

// `cause` is a part of the explanation.
inline testing::AssertionResult UsesGrpc(const Client& client, std::string_view cause) {
  const TransferPath path = client.transfer_path();
  return testing::AssertionResult(path.kind == TransferPath::Kind::kGrpc &&
                                  path.cause.find(cause) != std::string::npos)
         << path.cause;
}

inline bool TrueInForkedChild(const std::function<bool()>& check) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(check() ? 0 : 1);
  int status = -1;
  return child > 0 && ::waitpid(child, &status, 0) == child && status == 0;
}

// Until the result is destroyed.
inline auto SetVariable(const char* name, const std::string& value) {
  ::setenv(name, value.c_str(), 1);
  return absl::Cleanup([name] { ::unsetenv(name); });
}

}  // namespace gpumemd
