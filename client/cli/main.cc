// gpumemctl: reads the command line, runs one command, and turns its result into an exit status.

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <functional>
#include <iostream>

#include "absl/strings/numbers.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/size.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

enum ExitStatus : std::uint8_t {
  kSuccess = 0,
  kFailure = 1,
  kUsage = 2,
  kNoDaemon = 3,
  kNotFound = 4,
  kNoMemory = 5,
  kConflict = 6,
};

constexpr const char* kExitHelp =
    "Exit status: 0 success, 1 other failure, 2 bad usage, 3 daemon unreachable or unhealthy,\n"
    "4 no such bundle or device, 5 out of memory, 6 not the expected version.";

ExitStatus ExitStatusFor(const absl::Status& status) {
  switch (ReasonOf(status)) {
    case Reason::kInvalidArgument:
      return kUsage;
    case Reason::kUnreachable:
    case Reason::kTimeout:
    case Reason::kDeviceLost:
    case Reason::kShuttingDown:
      return kNoDaemon;
    case Reason::kUnknownBundle:
    case Reason::kUnknownDevice:
      return kNotFound;
    case Reason::kOutOfMemory:
      return kNoMemory;
    case Reason::kVersionMismatch:
      return kConflict;
    default:
      return status.ok() ? kSuccess : kFailure;
  }
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "gpumemctl " GPUMEMD_VERSION);
    app_.add_option("-a,--address", address_,
                    "unix:PATH or HOST:PORT (default: $GPUMEMD_ADDRESS, or the default socket)")
        ->type_name("ADDR");
    app_.add_flag("--json", json_, "Print JSON");
    app_.add_option("--timeout", timeout_, "Seconds to wait for an answer (default: 60)")
        ->check(CLI::Range(0.001, 1e6).description(""));
    app_.require_subcommand(0, 1);
    app_.fallthrough();
    AddInspecting();
    AddStoring();
    AddBench();
    app_.footer(kExitHelp);
  }

  int Run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kSuccess : kUsage;
    }
    if (!command_) {
      std::cerr << app_.help();
      return kUsage;
    }
    absl::Status status = command_();
    if (!std::cout.flush()) status.Update(SystemError("cannot write to standard output"));
    if (!status.ok() && json_) {
      const Json error = {{"reason", ReasonName(ReasonOf(status))}, {"message", MessageOf(status)}};
      std::cerr << error.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
    } else if (!status.ok()) {
      std::cerr << "gpumemctl: " << MessageOf(status) << '\n';
    }
    return ExitStatusFor(status);
  }

 private:
  ClientOptions options() const {
    return {.timeout = std::chrono::milliseconds(static_cast<std::int64_t>(timeout_ * 1000))};
  }

  // Adds a command that needs a connection.
  CLI::App& Add(const std::string& name, const std::string& help,
                const std::function<absl::Status(const Context&)>& command) {
    return *app_.add_subcommand(name, help)->callback([this, command] {
      command_ = [this, command]() -> absl::Status {
        ASSIGN_OR_RETURN(const Client client, Client::Connect(address_, options()));
        return command({client, json_});
      };
    });
  }

  void AddName(CLI::App& command) {
    command.add_option("NAME", put_.name, "The bundle's name")->required();
  }

  void AddExpectedVersion(CLI::App& command) {
    const auto read = [this](const std::string& text) {
      std::uint64_t version = kAbsent;
      if (text != "absent" && !absl::SimpleAtoi(text, &version)) {
        throw CLI::ValidationError("--if-version",
                                   Quote(text) + " is neither a version nor absent");
      }
      put_.expected_version = version;
    };
    command.add_option_function<std::string>("--if-version", read,
                                             "Only if the name is at this version, or `absent`");
  }

  void AddInspecting() {
    Add("devices", "List the daemon's devices", Devices);
    Add("status", "Show the daemon and its memory use", Status);
    Add("ls", "List bundles", [this](const Context& context) {
      return List(context, put_.name);
    }).add_option("PREFIX", put_.name, "Only names that start with this");
    AddName(Add("show", "Show a bundle and its tensors",
                [this](const Context& context) { return Show(context, put_.name); }));
    app_.add_subcommand("health", "Succeed if the daemon is serving")->callback([this] {
      command_ = [this] { return Health(address_, options(), json_); };
    });
  }

  void AddStoring() {
    CLI::App& put = Add("put", "Upload a file and publish it",
                        [this](const Context& context) { return Put(context, put_); });
    AddName(put);
    put.add_option("FILE", put_.file, "The file to read; - for standard input")->required();
    put.add_option("--device", put_.device, "Where to keep it (default: the first device)");
    AddExpectedVersion(put);

    CLI::App& get = Add("get", "Download a published file", [this](const Context& context) {
      return Get(context, put_.name, put_.file);
    });
    AddName(get);
    get.add_option("FILE", put_.file, "The file to write; - for standard output")->required();

    CLI::App& remove = Add("rm", "Unpublish a bundle", [this](const Context& context) {
      return Remove(context, put_.name, put_.expected_version);
    });
    AddName(remove);
    AddExpectedVersion(remove);
  }

  void AddBench() {
    CLI::App& bench = Add("bench", "Measure transfers, calls and work on the device",
                          [this](const Context& context) -> absl::Status {
                            ASSIGN_OR_RETURN(bench_.size, ParseSize(size_));
                            return Bench(context, bench_);
                          });
    bench.add_option("--size", size_, "How much to transfer (default: 1GiB)");
    bench.add_option("--device", bench_.device, "The device to use (default: the first)");
    bench
        .add_option("--only", bench_.parts, "The parts to run, separated by commas (default: all)")
        ->delimiter(',')
        ->check(CLI::IsMember(bench_.parts));
    bench.add_option("--runs", bench_.runs, "Runs to take the median of (default: 5)")
        ->check(CLI::Range(1, 1000));
  }

  CLI::App app_{"Inspects a gpumemd daemon, and moves files in and out of it.", "gpumemctl"};
  std::function<absl::Status()> command_;
  std::string address_;
  bool json_ = false;
  double timeout_ = 60;
  PutArguments put_;  // Other commands take their name and file from here too.
  BenchArguments bench_{};
  std::string size_ = "1GiB";
};

}  // namespace
}  // namespace gpumemd::cli

int main(int argc, char** argv) try {
  return gpumemd::cli::CommandLine().Run(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "gpumemctl: " << error.what() << '\n';
  return EXIT_FAILURE;
}
