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
  // For each device; a small one provokes Reason::kOutOfMemory.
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
  // With tenants: the token for CheckNothingInUse and DaemonTest's client. An admin's sees all.
  std::string token = {};
  // Run gpumemd-keeper too, from beside the program, so that bundles survive Restart. Otherwise
  // the daemon has no keeper, not even one of its own.
  bool keeper = false;
  // The program, unless $GPUMEMD_BINARY names one.
  std::string binary = GPUMEMD_DAEMON_PATH;
};

// A gpumemd process on a socket and a loopback port of its own, so that any number can run at
// once. It is killed when this object is destroyed, or when the thread that started it ends.
class TestDaemon {
 public:
  // Returns once the daemon serves. Otherwise the error holds its log.
  static absl::StatusOr<std::unique_ptr<TestDaemon>> Start(const TestDaemonOptions& options = {});
  TestDaemon(const TestDaemon&) = delete;
  TestDaemon& operator=(const TestDaemon&) = delete;
  ~TestDaemon();

  // The Unix socket.
  const std::string& address() const { return address_; }
  const std::string& tcp_address() const { return tcp_address_; }
  // As in the options.
  const std::string& token() const { return options_.token; }
  pid_t pid() const { return pid_; }
  // All that it, those before it and its keeper have written to standard error.
  std::string log() const;
  // An error that says what is held, unless all memory is given up within a moment.
  absl::Status CheckNothingInUse() const;

  // Waits for it to end, and kills it after `timeout`. Returns its exit status, or 128 plus the
  // number of the signal that ended it.
  int Wait(std::chrono::milliseconds timeout = std::chrono::seconds(10));
  // Sends `signal`, and waits.
  int Stop(int signal = SIGTERM);
  // Stops it if it still runs, and starts another on the same addresses. The keeper runs on.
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
