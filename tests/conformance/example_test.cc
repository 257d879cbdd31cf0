#include <cstdio>
#include <filesystem>

#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

using ExampleTest = ConformanceTest;

TEST_F(ExampleTest, ReshardsAColumnParallelWeightToRowParallel) {
  const auto program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("reshard");
  const std::string command = fmt::format("'{}' {}", program.string(), daemon().address());
  std::FILE* pipe = ::popen(command.c_str(), "r");
  ASSERT_NE(pipe, nullptr);
  std::string output(4096, '\0');
  output.resize(std::fread(output.data(), 1, output.size(), pipe));
  EXPECT_EQ(::pclose(pipe), 0);
  for (const char* line : {"256 x 128 on", "64 x 512 on", "The values match."}) {
    EXPECT_NE(output.find(line), std::string::npos) << output;
  }
}

}  // namespace
}  // namespace gpumemd
