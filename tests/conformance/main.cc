#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string_view>

#include "tests/conformance/claimant.h"

int main(int argc, char** argv) {
  if (argc == 4 && std::string_view(argv[1]) == gpumemd::Claimant::kFlag) {
    return gpumemd::Claimant::Main(argv[2], argv[3]);
  }
  testing::InitGoogleTest(&argc, argv);
  const char* backend = std::getenv("GPUMEMD_TEST_BACKEND");
  const bool needs_gpu = backend != nullptr && std::string_view(backend) == "cuda" &&
                         std::getenv("FAKE_CUDA") == nullptr;
  if (needs_gpu && ::access("/dev/nvidiactl", F_OK) != 0) {
    std::cout << "Skipped: this machine has no NVIDIA GPU.\n";
    return 77;
  }
  return RUN_ALL_TESTS();
}
