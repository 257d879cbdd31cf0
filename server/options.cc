#include "server/options.h"

#include <grp.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <filesystem>

#include "common/address.h"
#include "common/cli/documents.h"
#include "common/host.h"
#include "common/status.h"
#include "server/config.h"
#include "server/rpc/spelling.h"

namespace gpumemd::server {
namespace {

constexpr int kUsageError = 2;

// What is asked for beside the Options themselves.
struct Requests {
  std::string config;
  bool insecure = false;
  bool insecure_metrics = false;
};

absl::Status Invalid(std::string_view text, std::string_view expected) {
  return Error(Reason::kInvalidArgument, "{} is not {}", Quote(text), expected);
}

template <typename T>
std::optional<T> ReadNumber(const std::string& text, int base = 10) {
  T number = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number, base);
  return error == std::errc() && rest == end ? std::optional(number) : std::nullopt;
}

absl::StatusOr<std::uint64_t> ParseBlocks(const std::string& text) {
  ASSIGN_OR_RETURN(const std::uint64_t size, ParseSize(text));
  if (size >= kBlockBytes) return size;
  return Error(Reason::kInvalidArgument, "{} is less than one block of {}", FormatSize(size),
               FormatSize(kBlockBytes));
}

absl::StatusOr<mode_t> ParseMode(const std::string& text) {
  if (const auto mode = ReadNumber<mode_t>(text, 8); mode && *mode <= 0777) return *mode;
  return Invalid(text, "an octal mode such as 660");
}

absl::StatusOr<gid_t> ParseGroup(const std::string& text) {
  if (const group* found = ::getgrnam(text.c_str())) return found->gr_gid;
  if (const auto number = ReadNumber<gid_t>(text)) return *number;
  return Invalid(text, "the name or number of a group");
}

absl::StatusOr<std::string> ParseTcpAddress(const std::string& text) {
  const absl::StatusOr<Address> address = Address::Parse(text);
  if (!address.ok() || address->is_unix()) return Invalid(text, "HOST:PORT");
  return text;
}

// An empty path, as from a variable that is not set, must not turn protection off.
absl::StatusOr<std::string> ParsePath(const std::string& text) {
  if (text.empty()) return Invalid(text, "a path");
  return text;
}

// Reads "NAME=N".
absl::Status SetLimit(const std::string& text, Limits& limits) {
  const std::map<std::string, std::uint64_t*> settable = {
      {"bundle_tensors", &limits.bundle_tensors},
      {"bundles", &limits.bundles},
      {"calls_in_flight", &limits.calls_in_flight},
      {"claims", &limits.claims},
      {"events", &limits.events},
      {"exports", &limits.exports},
      {"handles", &limits.handles},
      {"leases", &limits.leases},
      {"manifest_bytes", &limits.manifest_bytes},
      {"plans", &limits.plans},
      {"streams", &limits.streams}};
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos) return Invalid(text, "NAME=N");
  const std::string name = text.substr(0, equals);
  if (!settable.contains(name)) {
    return MakeError(Reason::kInvalidArgument, UnknownKey(name, KeysOf(settable)));
  }
  const std::string value = text.substr(equals + 1);
  const std::uint64_t limit = name.ends_with("_bytes")
                                  ? ParseSize(value).value_or(0)
                                  : ReadNumber<std::uint64_t>(value).value_or(0);
  if (limit == 0) return Invalid(value, "a whole number above zero");
  *settable.at(name) = limit;
  return absl::OkStatus();
}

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

void AddSecurity(CLI::App& app, AccessOptions& access, Requests& requests) {
  Add(app, "--tls-cert", "FILE", ParsePath, access.tls.cert,
      "The certificate chain for TCP addresses, as PEM; reloaded when it changes");
  Add(app, "--tls-key", "FILE", ParsePath, access.tls.key, "Its private key, as PEM");
  Add(app, "--tls-client-ca", "FILE", ParsePath, access.tls.client_ca,
      "Require a client certificate signed by one of these authorities");
  app.add_flag("--tls-client-optional", access.tls.client_optional,
               "Let a tenant's token do in place of that certificate");
  Add(app, "--tenants", "FILE", ParsePath, access.tenants_file,
      "Tenants with their credentials and quotas, as JSON; reloaded when it changes");
  AddList(app, "--model-root", "DIR", access.model_roots,
          "A folder that checkpoints may be loaded from; repeatable (default: none)")
      ->check(CLI::Validator(CLI::ExistingDirectory).description(""));
  app.add_flag("--insecure", requests.insecure,
               "Allow addresses that are not loopback without TLS and authentication");
}

void AddMemory(CLI::App& app, BackendOptions& backend, MemoryLimits& memory) {
  // Together well below what would wake the kernel's OOM killer.
  const std::uint64_t host_bytes = HostMemoryBytes();
  backend.cpu_bytes = host_bytes / 2;
  memory.pinned_bytes = host_bytes / 4;

  using enum BackendChoice;
  AddChoice(app, "--backend", backend.choice, {{"auto", kAuto}, {"cuda", kCuda}, {"cpu", kCpu}},
            "auto uses GPUs if there are any (default: auto)");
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
      "The most pinned memory for clients, besides that (default: a quarter)");
}

void AddLimits(CLI::App& app, Limits& limits) {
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

void AddMonitoring(CLI::App& app, Options& options, Requests& requests) {
  Add(app, "--health-listen", "HOST:PORT", ParseTcpAddress, options.health_address,
      "Answers gRPC health checks without TLS, and nothing else");
  Add(app, "--metrics-listen", "HOST:PORT", ParseTcpAddress, options.metrics_address,
      "Serves Prometheus metrics at /metrics");
  app.add_flag("--insecure-metrics", requests.insecure_metrics,
               "Allow a metrics address that is not loopback");
  using enum Level;
  AddChoice(app, "--log-level", options.log.level,
            {{"debug", kDebug}, {"info", kInfo}, {"warning", kWarning}, {"error", kError}},
            "The least that is logged (default: info)");
  AddChoice(app, "--log-format", options.log.json, {{"text", false}, {"json", true}},
            "How each line of the log is written (default: text)");
}

cli::Manual MakeManual() {
  return {.section = 8,
          .sections = {
              {"Signals",
               "SIGTERM, SIGINT\tEnd the daemon within 5 seconds.\n"
               "SIGHUP\tReloads the certificates and the tenants file at once."},
              {"Exit status",
               "0\tIt was asked to stop.\n"
               "1\tIt could not start.\n"
               "2\tA flag, a variable or the configuration file is wrong.\n"
               "3\tA GPU had an error that only a new process recovers from."},
              {"See also", "gpumemctl(1)"},
          }};
}

void AddFlags(CLI::App& app, Options& options, Requests& requests) {
  app.set_version_flag("--version", "gpumemd " GPUMEMD_VERSION);
  cli::AddGenerateFlag(app, MakeManual());
  app.get_option("--generate")->configurable(false);
  Add(app, "--config", "FILE", ParsePath, requests.config, "A TOML file of flags and their values");
  app.option_defaults()->group("Listening");
  AddListening(app, options);
  app.option_defaults()->group("Security");
  AddSecurity(app, options.access, requests);
  app.option_defaults()->group("Memory");
  AddMemory(app, options.backend, options.engine.memory);
  AddLimits(app, options.engine.limits);
  Add(app, "--keeper", "PATH", ParsePath, options.engine.keeper,
      "The socket of a gpumemd-keeper, so that bundles outlive the daemon (default: none)");
  app.option_defaults()->group("Monitoring");
  AddMonitoring(app, options, requests);
}

void CheckCombination(const AccessOptions& access) {
  const auto expect = [](bool holds, const char* message) {
    if (!holds) throw CLI::ValidationError(message);
  };
  const TlsOptions& tls = access.tls;
  expect(tls.cert.empty() == tls.key.empty(), "--tls-cert and --tls-key need each other");
  expect(!tls.mutual() || tls.enabled(), "--tls-client-ca needs --tls-cert and --tls-key");
  expect(!tls.client_optional || (tls.mutual() && !access.tenants_file.empty()),
         "--tls-client-optional needs --tls-client-ca and --tenants");
}

// What is missing for the daemon to be reachable from a network; empty if nothing is.
std::string MissingProtection(const AccessOptions& access) {
  const std::string tls = "TLS (--tls-cert and --tls-key)";
  const std::string authentication = "authentication (--tenants or --tls-client-ca)";
  const bool authenticates = !access.tenants_file.empty() || access.tls.mutual();
  if (access.tls.enabled()) return authenticates ? "" : authentication;
  return authenticates ? tls : tls + " and " + authentication;
}

void Complete(Options& options, const Requests& requests) {
  if (options.addresses.empty()) options.addresses = {DefaultListenAddress()};
  for (std::string& root : options.access.model_roots) root = std::filesystem::absolute(root);
  if (requests.insecure) return;
  if (const std::string missing = MissingProtection(options.access); !missing.empty()) {
    options.listen.loopback_only = fmt::format(
        "without {} others could read and replace what is published; pass --insecure to accept "
        "that",
        missing);
  }
  if (!requests.insecure_metrics) {
    options.metrics_listen.loopback_only =
        "anyone who reached it could read the tenants' names and usage; pass --insecure-metrics to "
        "accept that";
  }
}

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv) {
  Options options;
  Requests requests;
  CLI::App app("Owns this host's GPU memory and serves it over gRPC.", "gpumemd");
  app.footer(
      "Each --some-flag is also the variable GPUMEMD_SOME_FLAG and the key some-flag of the "
      "--config file.\nThe command line comes first, then the environment, then the file.\n");
  AddFlags(app, options, requests);
  try {
    app.parse(argc, argv);
    options.warnings = ApplyEnvironment(app);
    if (!requests.config.empty()) ApplyConfigFile(app, requests.config);
    CheckCombination(options.access);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  Complete(options, requests);
  return options;
}

}  // namespace gpumemd::server
