#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string_view>

int main(int argc, char** argv) {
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
