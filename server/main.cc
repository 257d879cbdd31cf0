// gpumemd: starts, serves until it is told to stop or loses a device, and shuts down in order.

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "common/process.h"
#include "common/status.h"
#include "server/config/models.h"
#include "server/config/options.h"
#include "server/log/log.h"
#include "server/metrics/metrics.h"
#include "server/metrics/metrics_listener.h"
#include "server/operations/followers.h"
#include "server/operations/preloader.h"
#include "server/persistence/own_keeper.h"
#include "server/transport/peer_dialer.h"
#include "server/transport/server.h"

namespace gpumemd::server {
namespace {

using namespace std::chrono_literals;

constexpr int kCannotStart = 1;
constexpr int kDeviceLost = 3;

void Notify(std::string_view state) {
  if (const absl::Status status = NotifySupervisor(state); !status.ok()) {
    WriteLog(Level::kWarning, MessageOf(status));
  }
}

// Keeps up with the watched files meanwhile. Returns the status to exit with.
int WaitForEnd(Engine& engine, const std::vector<WatchedFiles*>& watched, const sigset_t& signals) {
  const timespec interval{.tv_nsec = 500'000'000};
  while (engine.status().ok()) {
    const int signal = ::sigtimedwait(&signals, nullptr, &interval);
    if (signal == SIGINT || signal == SIGTERM) {
      Log(Level::kInfo, "stopping on SIG{}", ::sigabbrev_np(signal));
      return EXIT_SUCCESS;
    }
    for (WatchedFiles* files : watched) signal == SIGHUP ? files->Reload() : files->Poll();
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

absl::StatusOr<Listeners> Listen(const Options& options) {
  Listeners listeners;
  for (const std::string& address : options.addresses) {
    ASSIGN_OR_RETURN(listeners.service.emplace_back(), Listener::Open(address, options.listen));
  }
  if (!options.health_address.empty()) {
    ASSIGN_OR_RETURN(listeners.health, Listener::Open(options.health_address, {}));
  }
  return listeners;
}

// The keeper belongs to the daemon's first Unix socket, or else to its first port.
absl::StatusOr<std::unique_ptr<OwnKeeper>> OwnKeeperFor(const Options& options,
                                                        const Listeners& listeners) {
  const auto& all = listeners.service;
  const auto local =
      std::ranges::find_if(all, [](const auto& one) { return one->address().is_unix(); });
  if (local != all.end()) {
    return OwnKeeper::For((*local)->sockets().front().get(), /*inherits=*/true);
  }
  ASSIGN_OR_RETURN(const Address asked, Address::Parse(options.addresses.front()));
  return OwnKeeper::For(all.front()->sockets().front().get(), /*inherits=*/asked.port() != 0);
}

// Null unless the daemon is to have one.
absl::StatusOr<std::unique_ptr<OwnKeeper>> PrepareOwnKeeper(const Options& options,
                                                            const Listeners& listeners) {
  auto keeper = OwnKeeperFor(options, listeners);
  if (options.keeper.empty()) return keeper;
  // An earlier daemon's own keeper would hold memory that this daemon does not count, and versions
  // that this daemon will replace.
  if (keeper.ok()) (*keeper)->End();
  return nullptr;
}

absl::StatusOr<std::unique_ptr<Engine>> StartEngine(const Options& options, OwnKeeper* own_keeper) {
  EngineOptions engine = options.engine;
  if (own_keeper != nullptr) {
    engine.keeper = {"the daemon's own keeper", [own_keeper] { return own_keeper->Connect(); }};
  } else if (options.keeper != kNoKeeper) {
    ASSIGN_OR_RETURN(const std::string path, SocketPathOf(options.keeper));
    engine.keeper = {"the keeper at " + path, [path] { return KeeperLink::Connect(path); }};
  }
  ASSIGN_OR_RETURN(Backend backend, OpenBackend(options.backend));
  Log(Level::kInfo, "gpumemd {}, backend {}: {}", GPUMEMD_VERSION, backend.name, backend.reason);
  for (const auto& device : backend.devices) {
    const DeviceInfo& info = device->info();
    Log(Level::kInfo, "{}: {}, {}", info.id, info.name, FormatSize(info.total_bytes));
  }
  return Engine::Create(std::move(backend), engine);
}

// Null without a configuration file that can be read again, unlike a pipe.
absl::StatusOr<std::unique_ptr<WatchedFiles>> WatchModels(const Options& options,
                                                          Preloader& preloader) {
  if (options.config.empty()) return nullptr;
  const auto apply = [&](const WatchedFiles::Contents& contents) -> absl::Status {
    ASSIGN_OR_RETURN(auto models,
                     ParseModels(contents.front(), options.config, options.auth.model_roots));
    return preloader.Declare(std::move(models));
  };
  if (std::filesystem::is_regular_file(options.config)) {
    return WatchedFiles::Open("models", {options.config}, apply);
  }
  RETURN_IF_ERROR(apply({options.config_text}));
  return nullptr;
}

void AnnounceReady(const Listeners& listeners, const MetricsListener* metrics) {
  std::string line = "ready";
  for (const auto& listener : listeners.service) line += " " + listener->address().ToString();
  if (listeners.health) line += " " + listeners.health->address().ToString();
  if (metrics != nullptr) line += " " + metrics->address().ToString();
  std::puts(line.c_str());
  std::ignore = std::fflush(stdout);
  Notify("READY=1");
}

absl::StatusOr<int> Serve(const Options& options, const sigset_t& signals) {
  ConfigureLog(options.log);
  for (const std::string& warning : options.warnings) WriteLog(Level::kWarning, warning);
  ASSIGN_OR_RETURN(const Listeners listeners, Listen(options));
  ASSIGN_OR_RETURN(const auto own_keeper, PrepareOwnKeeper(options, listeners));
  ASSIGN_OR_RETURN(const auto engine, StartEngine(options, own_keeper.get()));
  ASSIGN_OR_RETURN(const auto authenticator, Authenticator::Open(options.auth, *engine));
  const auto dialer = MakePeerDialer(*authenticator);
  engine->peers().SetDialer(dialer.get());
  Followers followers(*engine, [&authenticator](const std::string& tenant) {
    const auto known = authenticator->FindTenant(tenant);
    return known ? known->model_roots : std::vector<std::string>();
  });
  Preloader preloader(*engine);
  ASSIGN_OR_RETURN(const auto models, WatchModels(options, preloader));
  std::vector<WatchedFiles*> watched;
  for (const auto& files : authenticator->files()) watched.push_back(files.get());
  if (models) watched.push_back(models.get());
  std::shared_ptr<Metrics> metrics;
  std::unique_ptr<MetricsListener> metrics_listener;
  if (!options.metrics_address.empty()) {
    metrics = std::make_shared<Metrics>(*engine, *authenticator, watched);
    ASSIGN_OR_RETURN(metrics_listener, MetricsListener::Open(options.metrics_address,
                                                             options.metrics_listen, metrics));
  }
  ASSIGN_OR_RETURN(const auto server,
                   Server::Start(*engine, listeners, *authenticator, metrics.get()));
  // Only now can the daemon find itself among its peers.
  RETURN_IF_ERROR(preloader.Start());
  RETURN_IF_ERROR(followers.Start());
  AnnounceReady(listeners, metrics_listener.get());

  const int status = WaitForEnd(*engine, watched, signals);
  Notify("STOPPING=1");
  ExitByDeadline(status);
  // Whoever stops the daemon wants the memory back. After a lost device it is for the next daemon.
  if (own_keeper && status == EXIT_SUCCESS) {
    engine->keeper_sync()->StopWatching();
    own_keeper->End();
  }
  return status;
}

}  // namespace
}  // namespace gpumemd::server

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws only if a flag is declared wrongly.
int main(int argc, char** argv) {
  namespace server = gpumemd::server;
  const sigset_t signals = gpumemd::PrepareServerProcess({SIGHUP, SIGINT, SIGTERM});
  const auto parsed = server::ParseOptions(argc, argv);
  const auto* options = std::get_if<server::Options>(&parsed);
  if (options == nullptr) return *std::get_if<int>(&parsed);

  const absl::StatusOr<int> status = server::Serve(*options, signals);
  if (!status.ok()) server::WriteLog(server::Level::kError, gpumemd::MessageOf(status.status()));
  return status.value_or(server::kCannotStart);
}
