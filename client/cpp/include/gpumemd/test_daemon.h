// A private daemon for tests. Link gpumemd::testing.

#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

// The CMake target defines this as the daemon that was built or installed with the library.
#ifndef GPUMEMD_DAEMON_PATH
#define GPUMEMD_DAEMON_PATH "gpumemd"
#endif

namespace gpumemd {

struct TestDaemonOptions {
  // The bytes that the daemon may use of each device. A small limit provokes Reason::kOutOfMemory.
  std::optional<std::uint64_t> memory_limit = {};
  // "auto", "cuda", "vulkan" or "cpu". Empty means $GPUMEMD_TEST_BACKEND, or else "auto".
  std::string backend = {};
  // More flags for gpumemd.
  std::vector<std::string> arguments = {};
  // Added to this process's environment, from which the daemon inherits no GPUMEMD_ variable.
  std::map<std::string, std::string> environment = {};
  // The folders that Client::Load may read from.
  std::vector<std::string> model_roots = {};
  // The text of a tenants file. Without one, nobody needs credentials.
  std::string tenants = {};
  // With tenants: the token that CheckNothingInUse and DaemonTest's client use. Only an admin's
  // finds the leaks of every tenant.
  std::string token = {};
  // Also run gpumemd-keeper, from the daemon's folder, so that bundles survive Restart. Otherwise
  // the daemon has no keeper, and leaves no process behind.
  bool keeper = false;
  // The daemon's executable. $GPUMEMD_BINARY overrides it.
  std::string binary = GPUMEMD_DAEMON_PATH;
};

// A gpumemd process on a socket and a loopback port of its own, so that any number can run at once.
// It is killed when this object is destroyed, or when the thread that started it ends. Not
// thread-safe.
class TestDaemon {
 public:
  // Returns once the daemon serves. Otherwise the error holds its log.
  static absl::StatusOr<std::unique_ptr<TestDaemon>> Start(const TestDaemonOptions& options = {});
  TestDaemon(const TestDaemon&) = delete;
  TestDaemon& operator=(const TestDaemon&) = delete;
  ~TestDaemon();

  // The address of its Unix socket, for Client::Connect.
  const std::string& address() const { return address_; }
  const std::string& tcp_address() const { return tcp_address_; }
  // TestDaemonOptions::token.
  const std::string& token() const { return options_.token; }
  pid_t pid() const { return pid_; }
  // All that the daemon and its keeper have written to standard error, across restarts.
  std::string log() const;
  // Waits up to 2 s for all memory to be released. Otherwise the error says what is still held.
  absl::Status CheckNothingInUse() const;

  // Waits for the daemon to exit, and kills it after `timeout`. Returns its exit status, or 128
  // plus the number of the signal that ended it.
  int Wait(std::chrono::milliseconds timeout = std::chrono::seconds(10));
  // Sends `signal` to the daemon, and returns what Wait does.
  int Stop(int signal = SIGTERM);
  // Stops the daemon if it still runs, and starts another on the same addresses. The keeper runs
  // on.
  absl::Status Restart(int signal = SIGKILL);

 private:
  TestDaemon(TestDaemonOptions options, std::string directory)
      : options_(std::move(options)), directory_(std::move(directory)) {}

  absl::Status Prepare();
  absl::Status Launch();

  TestDaemonOptions options_;
  std::string directory_;
  std::string address_;
  std::string tcp_address_ = "127.0.0.1:0";
  pid_t keeper_pid_ = -1;
  pid_t pid_ = -1;
  std::optional<int> exit_status_;
};

}  // namespace gpumemd
