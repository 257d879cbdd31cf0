#include "server/config/options.h"

#include <CLI/CLI.hpp>
#include <filesystem>

#include "common/base/address.h"
#include "common/base/host.h"
#include "common/cli/completion.h"
#include "common/cli/documents.h"
#include "common/status.h"
#include "server/config/config_file.h"
#include "server/config/flag_values.h"
#include "server/sources/url.h"

namespace gpumemd::server {
namespace {

constexpr int kUsageError = 2;

// The flags that only steer how the Options are made.
struct Steering {
  bool insecure_metrics = false;
};

// Adds a flag whose value `parse` reads into `target`.
void Add(CLI::App& app, const std::string& flag, const char* type, auto parse, auto& target,
         const std::string& help) {
  const auto read = [&target, flag, parse](const std::string& text) {
    auto value = parse(text);
    if (!value.ok()) throw CLI::ValidationError(flag, MessageOf(value.status()));
    target = *std::move(value);
  };
  app.add_option_function<std::string>(flag, read, help)->type_name(type);
}

template <typename T>
void AddChoice(CLI::App& app, const std::string& flag, T& target,
               const std::vector<std::pair<std::string, T>>& choices, const std::string& help) {
  const auto read = [&target, choices](const std::string& text) {
    target = std::ranges::find(choices, text, &std::pair<std::string, T>::first)->second;
  };
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  app.add_option_function<std::string>(flag, read, help)->check(CLI::IsMember(names));
}

CLI::Option* AddList(CLI::App& app, const std::string& flag, const char* type,
                     std::vector<std::string>& target, const std::string& help) {
  return app.add_option(flag, target, help)->type_name(type)->allow_extra_args(false);
}

void AddListening(CLI::App& app, Options& options) {
  AddList(app, "--listen", "ADDR", options.addresses,
          "unix:PATH or HOST:PORT; repeatable; port 0 picks a free one (default: $GPUMEMD_ADDRESS, "
          "else this user's socket)");
  Add(app, "--socket-mode", "MODE", ParseMode, options.listen.socket_mode,
      "Permissions of Unix sockets, in octal (default: 660)");
  Add(app, "--socket-group", "GROUP", ParseGroup, options.listen.socket_group,
      "The group of Unix sockets, by name or number (default: the daemon's)");
}

void AddSecurity(CLI::App& app, AuthOptions& auth) {
  Add(app, "--tls-cert", "FILE", ParsePath, auth.tls.cert,
      "The certificate chain for TCP addresses, as PEM; reloaded when it changes");
  Add(app, "--tls-key", "FILE", ParsePath, auth.tls.key, "Its private key, as PEM");
  Add(app, "--tls-client-ca", "FILE", ParsePath, auth.tls.client_ca,
      "Require a client certificate signed by one of these authorities");
  app.add_flag("--tls-client-optional", auth.tls.client_optional,
               "Let a tenant's token do in place of that certificate");
  Add(app, "--tenants", "FILE", ParsePath, auth.tenants_file,
      "Tenants with their credentials and quotas, as JSON; reloaded when it changes");
  app.add_flag("--insecure", auth.insecure,
               "Allow addresses that are not loopback without TLS and authentication");
}

void AddSources(CLI::App& app, AuthOptions& auth, PeerOptions& peers) {
  const auto check_root = [](std::string& root) {
    return IsUrl(root) ? MessageOf(SourceUrl::ParseRoot(root).status())
                       : CLI::ExistingDirectory(root);
  };
  AddList(app, "--model-root", "DIR|URL", auth.model_roots,
          "Where models may be loaded from: a folder, hf://ORG[/NAME], s3://BUCKET[/PREFIX], "
          "https://HOST/PATH or gpumemd://HOST:PORT/[PREFIX]; repeatable (default: none)")
      ->check(CLI::Validator(check_root, ""));
  const auto read_peers = [&peers](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      const auto address = ParseTcpAddress(text);
      if (!address.ok()) throw CLI::ValidationError("--peers", MessageOf(address.status()));
      peers.fleet.push_back(*Address::Parse(*address));
    }
  };
  app.add_option_function<std::vector<std::string>>(
         "--peers", read_peers, "Daemons to ask before a URL: all addresses of HOST; repeatable")
      ->type_name("HOST:PORT")
      ->allow_extra_args(false);
  Add(app, "--peer-ca", "FILE", ParsePath, auth.peer_ca,
      "The authorities of other daemons' certificates (default: --tls-client-ca, else the "
      "system's)");
  Add(app, "--peer-token-file", "FILE", ParsePath, auth.peer_token_file,
      "The token to show other daemons, unless a tenant has its own");
  Add(app, "--source-timeout", "SECONDS", ParseTimeout, peers.timeout,
      "How long a server or another daemon may be silent before it is tried again (default: 30)");
  peers.delta_bytes = HostMemoryBytes() / 32;
  Add(app, "--delta-limit", "SIZE", ParseSize, peers.delta_bytes,
      "The most memory for what changed between versions that other daemons copy (default: 1/32 of "
      "the host's)");
}

void AddMemory(CLI::App& app, BackendOptions& backend, MemoryLimits& memory) {
  // Together well below what would wake the kernel's OOM killer.
  const std::uint64_t host_bytes = HostMemoryBytes();
  backend.cpu_bytes = host_bytes / 2;
  memory.pinned_bytes = host_bytes / 4;

  using enum BackendChoice;
  AddChoice(app, "--backend", backend.choice,
            {{"auto", kAuto}, {"cuda", kCuda}, {"vulkan", kVulkan}, {"cpu", kCpu}},
            "auto takes the first of these that has a device (default: auto)");
  AddList(app, "--devices", "LIST", backend.gpus,
          "The GPUs to use, as ordinals or UUIDs separated by commas (default: all)")
      ->delimiter(',');
  app.add_option("--cpu-devices", backend.cpu_devices, "How many CPU devices (default: 1)")
      ->type_name("N")
      ->check(CLI::Range(1, 64).description(""));
  Add(app, "--memory-limit", "SIZE", ParseBlocks, memory.device_bytes,
      "The most to use of each device (default: all that it has)");
  Add(app, "--cpu-memory", "SIZE", ParseBlocks, backend.cpu_bytes,
      "What the CPU devices have, together (default: half of the host's or cgroup's)");
  Add(app, "--pinned-limit", "SIZE", ParseSize, memory.pinned_bytes,
      "The most pinned memory, for clients and demoted bundles, besides that (default: a quarter)");
}

void AddTiers(CLI::App& app, EngineOptions& engine) {
  Add(app, "--state-dir", "DIR", ParsePath, engine.store.state_dir,
      "A folder where bundles outlive a reboot, and go when memory is full (default: none)");
  Add(app, "--state-limit", "SIZE", ParseSize, engine.store.limit,
      "The most to store there (default: three quarters of its file system)");
  Add(app, "--eviction-grace", "SECONDS", ParseSeconds, engine.eviction_grace,
      "How long after its last use a bundle is safe from other tenants (default: 60)");
}

void AddLimits(CLI::App& app, Limits& limits) {
  limits.bookkeeping_bytes = std::min(limits.bookkeeping_bytes, HostMemoryBytes() / 8);
  const auto read = [&limits](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      const absl::Status status = SetLimit(text, limits);
      if (!status.ok()) throw CLI::ValidationError("--limit", MessageOf(status));
    }
  };
  app.add_option_function<std::vector<std::string>>(
         "--limit", read, "Changes a limit on clients, such as leases=100; repeatable")
      ->type_name("NAME=N")
      ->allow_extra_args(false);
}

void AddMonitoring(CLI::App& app, Options& options, Steering& steering) {
  Add(app, "--health-listen", "HOST:PORT", ParseTcpAddress, options.health_address,
      "Answers gRPC health checks without TLS, and nothing else");
  Add(app, "--metrics-listen", "HOST:PORT", ParseTcpAddress, options.metrics_address,
      "Serves Prometheus metrics at /metrics");
  app.add_flag("--insecure-metrics", steering.insecure_metrics,
               "Allow a metrics address that is not loopback");
  using enum Level;
  AddChoice(app, "--log-level", options.log.level,
            {{"debug", kDebug}, {"info", kInfo}, {"warning", kWarning}, {"error", kError}},
            "The least that is logged (default: info)");
  AddChoice(app, "--log-format", options.log.json, {{"text", false}, {"json", true}},
            "How each line of the log is written (default: text)");
}

void AddFlags(CLI::App& app, Options& options, Steering& steering) {
  app.set_version_flag("--version", "gpumemd " GPUMEMD_VERSION);
  cli::AddGenerateFlag(app);
  Add(app, "--config", "FILE", ParsePath, options.config,
      "A TOML file of flags and their values, and of [[model]] tables");
  app.option_defaults()->group("Listening");
  AddListening(app, options);
  app.option_defaults()->group("Security");
  AddSecurity(app, options.auth);
  app.option_defaults()->group("Sources");
  AddSources(app, options.auth, options.engine.peers);
  app.option_defaults()->group("Memory");
  AddMemory(app, options.backend, options.engine.memory);
  AddTiers(app, options.engine);
  AddLimits(app, options.engine.limits);
  Add(app, "--keeper", "PATH|none", ParsePath, options.keeper,
      "The socket of a gpumemd-keeper, so that bundles outlive a stop too; none loses them in a "
      "crash (default: a keeper of its own, which a stop ends)");
  app.option_defaults()->group("Monitoring");
  AddMonitoring(app, options, steering);
}

void CheckCombination(const Options& options) {
  const auto expect = [](bool holds, const char* message) {
    if (!holds) throw CLI::ValidationError(message);
  };
  const AuthOptions& auth = options.auth;
  const TlsOptions& tls = auth.tls;
  expect(options.backend.cpu_bytes / options.backend.cpu_devices >= kBlockBytes,
         "--cpu-memory must give each of --cpu-devices at least one block of 2 MiB");
  expect(!options.engine.store.limit || !options.engine.store.state_dir.empty(),
         "--state-limit needs --state-dir");
  expect(tls.cert.empty() == tls.key.empty(), "--tls-cert and --tls-key need each other");
  expect(!tls.mutual() || tls.enabled(), "--tls-client-ca needs --tls-cert and --tls-key");
  expect(!tls.client_optional || (tls.mutual() && !auth.tenants_file.empty()),
         "--tls-client-optional needs --tls-client-ca and --tenants");
}

// What is missing for the daemon to be reachable from a network; empty if nothing is.
std::string MissingProtection(const AuthOptions& auth) {
  const std::string tls = "TLS (--tls-cert and --tls-key)";
  const std::string authentication = "authentication (--tenants or --tls-client-ca)";
  const bool authenticates = !auth.tenants_file.empty() || auth.tls.mutual();
  if (auth.tls.enabled()) return authenticates ? "" : authentication;
  return authenticates ? tls : tls + " and " + authentication;
}

void Complete(Options& options, const Steering& steering) {
  if (options.addresses.empty()) options.addresses = {DefaultListenAddress()};
  for (std::string& root : options.auth.model_roots) {
    if (!IsUrl(root)) root = std::filesystem::absolute(root);
  }
  if (options.auth.insecure) return;
  if (const std::string missing = MissingProtection(options.auth); !missing.empty()) {
    options.listen.loopback_only = fmt::format(
        "without {} others could read and replace what is published; pass --insecure to accept "
        "that",
        missing);
  }
  if (!steering.insecure_metrics) {
    options.metrics_listen.loopback_only =
        "anyone who reached it could read the names of tenants and bundles, and their usage; pass "
        "--insecure-metrics to "
        "accept that";
  }
}

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv) {
  Options options;
  Steering steering;
  CLI::App app("Owns this host's GPU memory and serves it over gRPC.", "gpumemd");
  app.footer(
      "Each --some-flag is also the variable GPUMEMD_SOME_FLAG and the key some-flag of the "
      "--config file.\nThe command line comes first, then the environment, then the file.\n");
  AddFlags(app, options, steering);
  if (const auto status = cli::AnswerCompletion(app, argc, argv)) return *status;
  try {
    app.parse(argc, argv);
    options.warnings = ApplyEnvironment(app);
    if (!options.config.empty()) options.config_text = ApplyConfigFile(app, options.config);
    CheckCombination(options);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  Complete(options, steering);
  return options;
}

}  // namespace gpumemd::server
