// What users are shown: the examples, the manual's code, and the daemon for their tests.

#include <cstdio>
#include <filesystem>

#include "tests/conformance/fixture.h"
#include "tests/conformance/safetensors.h"
#include "tests/support/scratch_folder.h"

namespace gpumemd {
namespace {

class ExampleTest : public ConformanceTest {
 protected:
  TestDaemonOptions daemon_options() const override {
    return {.arguments = {"--cpu-devices=2"}, .model_roots = {root_.path()}};
  }

  // Runs a program from beside this one, which must succeed, and returns its output.
  std::string OutputOf(const char* name) const {
    const auto address = SetVariable("GPUMEMD_ADDRESS", daemon().address());
    const auto program = std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
    std::FILE* pipe = ::popen(fmt::format("'{}'", program.string()).c_str(), "r");
    if (pipe == nullptr) throw std::runtime_error("cannot run " + program.string());
    std::string output(4096, '\0');
    output.resize(std::fread(output.data(), 1, output.size(), pipe));
    EXPECT_EQ(::pclose(pipe), 0);
    return output;
  }

  const ScratchFolder root_;
};

TEST_F(ExampleTest, ReshardsAColumnParallelWeightToRowParallel) {
  const std::string output = OutputOf("reshard");
  for (const char* line : {"256 x 128 on", "64 x 512 on", "The values match."}) {
    EXPECT_NE(output.find(line), std::string::npos) << output;
  }
}

TEST_F(ExampleTest, TheManualsCodeRuns) {
  if (vulkan()) GTEST_SKIP() << "a Vulkan device cannot be mapped";
  root_.Write("llama-8b/model.safetensors", Safetensors({{"lm_head.weight", Filled(64, 1)}}));
  root_.Write("llama-8b-tuned/model.safetensors", Safetensors({{"lm_head.weight", Filled(64, 2)}}));
  EXPECT_EQ(OutputOf("cpp_manual"), "The last block has run.\n");
  for (const char* name : {"llama", "matrix", "table"}) EXPECT_OK(client().Unpublish(name));
}

TEST(TestDaemonTest, StartsNoKeeperThatWouldOutliveIt) {
  const auto daemon = Must(TestDaemon::Start({.backend = "cpu"}));
  EXPECT_EQ(Must(Must(Client::Connect(daemon->address())).GetUsage()).keeper, KeeperState::kNone);
}

TEST(TestDaemonTest, TakesNoFlagsFromTheEnvironmentUnlessToldTo) {
  const auto devices = [](const TestDaemonOptions& options) {
    const auto daemon = Must(TestDaemon::Start(options));
    return Must(Must(Client::Connect(daemon->address())).ListDevices()).size();
  };
  const auto inherited = SetVariable("GPUMEMD_CPU_DEVICES", "3");
  EXPECT_EQ(devices({.backend = "cpu"}), 1);
  EXPECT_EQ(devices({.backend = "cpu", .environment = {{"GPUMEMD_CPU_DEVICES", "2"}}}), 2);
}

}  // namespace
}  // namespace gpumemd
