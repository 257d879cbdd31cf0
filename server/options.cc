#include "server/options.h"

#include <CLI/CLI.hpp>
#include <charconv>

#include "common/address.h"
#include "common/host.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

constexpr int kUsageError = 2;

// Adds a flag that reads a size of at least `smallest` into `target`.
void AddSize(CLI::App& app, const std::string& flag, auto& target, std::uint64_t smallest,
             const std::string& help) {
  const auto read = [&target, flag, smallest](const std::string& text) {
    const absl::StatusOr<std::uint64_t> size = ParseSize(text);
    if (!size.ok()) throw CLI::ValidationError(flag, MessageOf(size.status()));
    if (*size < smallest) {
      throw CLI::ValidationError(flag, fmt::format("{} is less than one block of {}",
                                                   FormatSize(*size), FormatSize(smallest)));
    }
    target = *size;
  };
  app.add_option_function<std::string>(flag, read, help)->type_name("SIZE");
}

mode_t ParseMode(const std::string& text) {
  mode_t mode = 0;
  const char* end = text.data() + text.size();
  if (text.empty() || std::from_chars(text.data(), end, mode, 8).ptr != end || mode > 0777) {
    throw CLI::ValidationError("--socket-mode", Quote(text) + " is not an octal mode such as 660");
  }
  return mode;
}

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv) {
  Options options;
  // Together well below what would wake the kernel's OOM killer.
  const std::uint64_t host_bytes = HostMemoryBytes();
  options.backend.host_bytes = host_bytes / 2;
  options.limits.pinned_bytes = host_bytes / 4;

  CLI::App app("Owns this host's GPU memory and serves it over gRPC.", "gpumemd");
  app.set_version_flag("--version", "gpumemd " GPUMEMD_VERSION);
  app.add_option("--listen", options.addresses,
                 "unix:PATH or HOST:PORT; repeatable; port 0 picks a free one (default: " +
                     DefaultListenAddress() + ")")
      ->type_name("ADDR")
      ->allow_extra_args(false);
  app.add_flag("--insecure", options.listen.insecure, "Allow addresses that are not loopback");
  app.add_option_function<std::string>(
         "--socket-mode",
         [&](const std::string& text) { options.listen.socket_mode = ParseMode(text); },
         "Permissions of Unix sockets, in octal (default: 660)")
      ->type_name("MODE");
  const std::map<std::string, BackendChoice> backends = {
      {"auto", BackendChoice::kAuto}, {"cuda", BackendChoice::kCuda}, {"cpu", BackendChoice::kCpu}};
  app.add_option_function<std::string>(
         "--backend", [&](const std::string& name) { options.backend.choice = backends.at(name); },
         "auto uses GPUs if there are any (default: auto)")
      ->check(CLI::IsMember(backends));
  app.add_option("--devices", options.backend.gpus,
                 "The GPUs to use, as ordinals or UUIDs separated by commas (default: all)")
      ->type_name("LIST")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--cpu-devices", options.backend.cpu_devices, "How many CPU devices (default: 1)")
      ->check(CLI::Range(1, 64));
  AddSize(app, "--memory-limit", options.limits.device_bytes, kBlockBytes,
          "The most to use of each device (default: all that it has)");
  AddSize(app, "--host-memory", options.backend.host_bytes, kBlockBytes,
          "What the CPU devices have, together (default: half of the host's or cgroup's)");
  AddSize(app, "--pinned-limit", options.limits.pinned_bytes, 0,
          "The most pinned memory for clients, besides that (default: a quarter)");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (options.addresses.empty()) options.addresses = {DefaultListenAddress()};
  return options;
}

}  // namespace gpumemd::server
