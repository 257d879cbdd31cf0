// A GoogleTest fixture with a private daemon. Link gpumemd::testing and GoogleTest.
//
//   class CacheTest : public gpumemd::DaemonTest {
//     gpumemd::TestDaemonOptions daemon_options() const override {
//       return {.memory_limit = 1 << 26};
//     }
//   };
//   TEST_F(CacheTest, Evicts) { Cache cache(client()); ... }

#pragma once

#include <gtest/gtest.h>

#include <memory>

#include "gpumemd/client.h"
#include "gpumemd/test_daemon.h"

namespace gpumemd {

// Gives each test its own daemon, on a GPU if there is one, and a client of it. A test fails if it
// leaves memory in use: a buffer, a mapping or a published bundle.
class DaemonTest : public ::testing::Test {
 protected:
  virtual TestDaemonOptions daemon_options() const { return {}; }
  // The options of client(). Their token is replaced by TestDaemonOptions::token.
  virtual ClientOptions client_options() const { return {}; }

  bool started() const { return client_ != nullptr; }
  TestDaemon& daemon() const { return *daemon_; }
  const Client& client() const { return *client_; }
  // For a test that means to leave memory in use, or ends the daemon itself.
  void AllowLeaks() { allow_leaks_ = true; }

  void SetUp() override {
    auto daemon = TestDaemon::Start(daemon_options());
    ASSERT_TRUE(daemon.ok()) << daemon.status();
    daemon_ = *std::move(daemon);
    ClientOptions options = client_options();
    options.token = daemon_->token();
    const auto client = Client::Connect(daemon_->address(), options);
    ASSERT_TRUE(client.ok()) << client.status();
    client_ = std::make_unique<Client>(*client);
  }

  void TearDown() override {
    if (!started() || allow_leaks_ || HasFailure()) return;
    const absl::Status leaks = daemon_->CheckNothingInUse();
    EXPECT_TRUE(leaks.ok()) << leaks.message() << "; if that is meant, call AllowLeaks()";
  }

 private:
  std::unique_ptr<TestDaemon> daemon_;
  std::unique_ptr<Client> client_;
  bool allow_leaks_ = false;
};

}  // namespace gpumemd
