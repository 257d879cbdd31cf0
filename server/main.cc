// gpumemd: starts, serves until it is told to stop or loses a device, and shuts down in order.

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/status.h"
#include "server/device/log.h"
#include "server/options.h"
#include "server/rpc/server.h"

namespace gpumemd::server {
namespace {

using namespace std::chrono_literals;

constexpr int kCannotStart = 1;
constexpr int kDeviceLost = 3;

// Must come before any thread starts, as threads inherit the signal mask.
sigset_t PrepareProcess() {
  sigset_t stop_signals;
  ::sigemptyset(&stop_signals);
  ::sigaddset(&stop_signals, SIGINT);
  ::sigaddset(&stop_signals, SIGTERM);
  ::pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::ignore = std::signal(SIGPIPE, SIG_IGN);

  // Each host block is an open file.
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
  // Distributions build Abseil with a debugging aid that takes one global lock for each of gRPC's.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  return stop_signals;
}

// Returns the status to exit with.
int WaitForEnd(Engine& engine, const sigset_t& stop_signals) {
  const timespec interval{.tv_nsec = 500'000'000};
  while (engine.status().ok()) {
    if (const int signal = ::sigtimedwait(&stop_signals, nullptr, &interval); signal > 0) {
      Log(Level::kInfo, "stopping on SIG{}", ::sigabbrev_np(signal));
      return EXIT_SUCCESS;
    }
    // Notices the loss of a device that nobody is using.
    engine.pools().ListDevices().IgnoreError();
  }
  Log(Level::kError, "{}; exiting, as only a new process can recover", MessageOf(engine.status()));
  std::this_thread::sleep_for(1s);  // Lets clients and health checks learn the cause.
  return kDeviceLost;
}

// A driver that hangs must not keep the process from ending; the kernel then cleans up.
void ExitByDeadline(int status) {
  std::thread([status] {
    std::this_thread::sleep_for(4s);
    Log(Level::kWarning, "shutdown is taking too long; exiting without finishing it");
    std::_Exit(status);
  }).detach();
}

absl::StatusOr<int> Serve(const Options& options, const sigset_t& stop_signals) {
  std::vector<std::unique_ptr<Listener>> listeners;
  for (const std::string& address : options.addresses) {
    ASSIGN_OR_RETURN(listeners.emplace_back(), Listener::Open(address, options.listen));
  }
  ASSIGN_OR_RETURN(Backend backend, OpenBackend(options.backend));
  Log(Level::kInfo, "gpumemd {}, backend {}: {}", GPUMEMD_VERSION, backend.name, backend.reason);
  for (const auto& device : backend.devices) {
    const DeviceInfo& info = device->info();
    Log(Level::kInfo, "{}: {}, {}", info.id, info.name, FormatSize(info.total_bytes));
  }
  ASSIGN_OR_RETURN(const auto engine, Engine::Create(std::move(backend), {options.limits}));
  ASSIGN_OR_RETURN(const auto server, Server::Start(*engine, listeners));

  std::string line = "ready";
  for (const auto& listener : listeners) line += " " + listener->address().ToString();
  std::puts(line.c_str());
  std::ignore = std::fflush(stdout);

  const int status = WaitForEnd(*engine, stop_signals);
  ExitByDeadline(status);
  return status;
}

}  // namespace
}  // namespace gpumemd::server

int main(int argc, char** argv) {
  namespace server = gpumemd::server;
  const sigset_t stop_signals = server::PrepareProcess();
  const auto parsed = server::ParseOptions(argc, argv);
  const auto* options = std::get_if<server::Options>(&parsed);
  if (options == nullptr) return *std::get_if<int>(&parsed);

  const absl::StatusOr<int> status = server::Serve(*options, stop_signals);
  if (!status.ok()) server::WriteLog(server::Level::kError, gpumemd::MessageOf(status.status()));
  return status.value_or(server::kCannotStart);
}
