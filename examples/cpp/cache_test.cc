// Integration tests against a private daemon. They run unchanged with and without a GPU.

#include <gpumemd/gtest.h>
#include <gpumemd/typed_buffer.h>

#include <vector>

namespace {

class CacheTest : public gpumemd::DaemonTest {
  gpumemd::TestDaemonOptions daemon_options() const override { return {.memory_limit = 64 << 20}; }
};

TEST_F(CacheTest, KeepsValues) {
  const std::vector<float> values = {1, 2, 3};
  const auto buffer = gpumemd::TypedBuffer<float>::Allocate(client(), values.size());
  ASSERT_TRUE(buffer.ok()) << buffer.status();
  ASSERT_TRUE(buffer->Upload(values).ok());
  EXPECT_EQ(buffer->Download().value(), values);
}

TEST_F(CacheTest, RunsOutOfMemory) {
  EXPECT_EQ(gpumemd::ReasonOf(client().Allocate(128 << 20).status()),
            gpumemd::Reason::kOutOfMemory);
}

// Enable it to see the fixture fail a test that leaves memory in use.
TEST_F(CacheTest, DISABLED_Leaks) {
  const gpumemd::Buffer buffer = client().Allocate(1024).value();
  EXPECT_TRUE(client().Publish("forgotten", {{"data", gpumemd::Tensor::Bytes(buffer)}}).ok());
}

}  // namespace
