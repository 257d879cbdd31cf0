// gpumemctl: reads the command line, and runs one command.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <clocale>
#include <cstdlib>
#include <functional>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "client/cli/commands.h"
#include "client/cli/exit_status.h"
#include "client/cli/interruption.h"
#include "client/cli/text.h"
#include "common/cli/completion.h"
#include "common/cli/documents.h"
#include "common/size.h"
#include "common/spelling.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

using std::chrono::milliseconds;

// Adds an option whose text `read` stores, or refuses as not being `what`.
CLI::Option* AddRead(CLI::App& app, const std::string& names, const std::string& help,
                     const char* what, const std::function<bool(const std::string&)>& read) {
  return app.add_option(names, help)->expected(1)->each([what, read](const std::string& text) {
    if (!read(text)) throw CLI::ValidationError(fmt::format("{} is not {}", Quote(text), what));
  });
}

// CLI11's own conversion takes -1 for a large number, and 010 for 8. Underscores are ignored, as
// FormatVersion puts them in.
bool ParseNumber(const std::string& text, std::uint64_t& number) {
  return absl::SimpleAtoi(absl::StrReplaceAll(text, {{"_", ""}}), &number);
}

template <typename Number>
CLI::Option* AddNumber(CLI::App& app, const std::string& names, Number& target,
                       const std::string& help) {
  return AddRead(app, names, help, "a whole number", [&target](const std::string& text) {
    std::uint64_t number = 0;
    const bool valid = ParseNumber(text, number);
    target = number;
    return valid;
  });
}

template <typename Duration>
void AddSeconds(CLI::App& app, const std::string& names, Duration& target,
                const std::string& help) {
  AddRead(app, names, help, "0.001 to 1000000 seconds", [&target](const std::string& text) {
    double seconds = 0;
    const bool valid = absl::SimpleAtod(text, &seconds) && seconds >= 0.001 && seconds <= 1e6;
    if (valid) target = std::chrono::round<milliseconds>(std::chrono::duration<double>(seconds));
    return valid;
  })->type_name("SECONDS");
}

// What other tools call the commands.
constexpr auto kSynonyms = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"list", "ls"},
    {"remove", "rm"},
    {"delete", "rm"},
    {"unload", "rm"},
    {"unpublish", "rm"},
    {"describe", "show"},
    {"inspect", "show"},
    {"info", "show"},
    {"pull", "load"},
    {"publish", "load"},
    {"upload", "put"},
    {"download", "get"},
    {"evict", "demote"},
    {"pin", "lock"},
    {"ps", "status"},
    {"help", "--help"},
});

std::string UnknownCommand(const CLI::App& app, const std::string& word) {
  if (word == "stop" || word == "shutdown") {
    return "gpumemctl does not stop the daemon; send it SIGTERM, or use systemctl";
  }
  std::vector<std::string> commands;
  for (const CLI::App* command : app.get_subcommands({})) commands.push_back(command->get_name());
  std::string meant = LikelyMeant(word, commands);
  for (const auto& [synonym, command] : kSynonyms) {
    if (synonym == word) meant = command;
  }
  return fmt::format("unknown command {}; {}", Quote(word),
                     meant.empty() ? "see --help" : "did you mean " + Quote(meant) + '?');
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "gpumemctl " GPUMEMD_VERSION);
    app_.add_option("-a,--address", target_.address,
                    "unix:PATH or HOST:PORT (default: $GPUMEMD_ADDRESS, or the default socket)")
        ->type_name("ADDR");
    app_.add_flag("--json", target_.json, "Print JSON");
    AddSeconds(app_, "--timeout", timeout_,
               "How long to wait for an answer (default: 60; for wait, no limit)");
    AddGenerateFlag(app_);
    AddCredentials();
    app_.require_subcommand(0, 1);
    app_.fallthrough();
    AddInspecting();
    AddPut();
    AddLoad();
    AddGet();
    AddManaging();
    AddMonitoring();
    AddBench();
    AddCompletion();
    app_.footer(std::string("Exit status:\n") + kExitHelp);
  }

  int Run(int argc, char** argv) {
    if (const auto status = AnswerCompletion(app_, argc, argv, BundleNames)) return *status;
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      const bool json = std::find(argv, argv + argc, std::string_view("--json")) != argv + argc;
      return Report(Error(Reason::kInvalidArgument, "{}", Explain(error)), "", json);
    }
    if (!command_) {
      std::cerr << app_.help();
      return kUsage;
    }
    const std::string name = app_.get_subcommands().front()->get_name();
    target_.options.label = fmt::format("gpumemctl {} (pid {})", name, ::getpid());
    target_.options.timeout = timeout_.value_or(target_.options.timeout);
    absl::Status status = command_();
    if (!std::cout.flush()) status.Update(SystemError("cannot write to standard output"));
    const ExitStatus exit_status = Report(status, name, target_.json);
    Interruption::PassOn();
    return exit_status;
  }

 private:
  std::string Explain(const CLI::ParseError& error) const {
    const std::vector<std::string> unused = app_.remaining();
    const bool lacks_command = app_.get_subcommands().empty() && !unused.empty();
    return lacks_command && !unused.front().starts_with('-')
               ? UnknownCommand(app_, unused.front())
               : fmt::format("{}; see --help", error.what());
  }

  CLI::App& AddUnconnected(const std::string& name, const std::string& help,
                           const std::function<absl::Status()>& command) {
    return *app_.add_subcommand(name, help)->callback([this, command] { command_ = command; });
  }

  CLI::App& Add(const std::string& name, const std::string& help,
                const std::function<absl::Status(const Context&)>& command) {
    return AddUnconnected(name, help, [this, command]() -> absl::Status {
      ASSIGN_OR_RETURN(const Client client, Client::Connect(target_.address, target_.options));
      return command({client, target_.options.label, target_.json});
    });
  }

  // Adds a command whose first argument is a bundle's name.
  CLI::App& AddNamed(const std::string& name, const std::string& help,
                     const std::function<absl::Status(const Context&)>& command) {
    CLI::App& added = Add(name, help, [this, command](const Context& context) {
      return SuggestNames(context, command(context), change_.name);
    });
    added.add_option("NAME", change_.name, "The bundle's name")->required();
    return added;
  }

  void AddExpectedVersion(CLI::App& command) {
    AddRead(command, "--expected-version", "Only if the name is at this version, or `absent`",
            "a version or `absent`",
            [this](const std::string& text) {
              std::uint64_t& version = change_.expected_version.emplace(kAbsent);
              return text == "absent" || ParseNumber(text, version);
            })
        ->type_name("VERSION");
  }

  void AddDevice(CLI::App& command) {
    command
        .add_option("--device", change_.device, "Where to keep it, if not on the default device")
        ->type_name("DEVICE");
  }

  void AddCredentials() {
    constexpr const char* kGroup = "Credentials (each defaults to its $GPUMEMD_ variable)";
    const auto add = [&](const char* flag, const char* type, std::string& value, const char* help) {
      app_.add_option(flag, value, help)->type_name(type)->group(kGroup);
    };
    const auto add_flag = [&](const char* flag, std::optional<bool>& value, const char* help) {
      const auto set = [&value](std::int64_t count) { value = count > 0; };
      app_.add_flag_function(flag, set, help)->group(kGroup);
    };
    ClientOptions& options = target_.options;
    add("--token", "TOKEN", options.token, "A tenant's token (other users can see a command line)");
    add("--token-file", "FILE", options.token_file, "A file that holds the token");
    add_flag("--tls", options.tls, "Use TLS over TCP (implied by --ca and --cert)");
    add("--ca", "FILE", options.ca, "The authorities to trust (default: the system's)");
    add("--cert", "FILE", options.cert, "This client's certificate");
    add("--key", "FILE", options.key, "The certificate's private key");
    add("--server-name", "HOST", options.server_name,
        "The name in the daemon's certificate (default: the address's host)");
    add_flag("--plaintext-token", options.plaintext_token,
             "Send a token to another host without TLS");
  }

  void AddInspecting() {
    Add("devices", "List the daemon's devices", Devices);
    CLI::App& list = Add("ls", "List bundles", [this](const Context& context) {
      return List(context, change_.name, only_names_);
    });
    list.add_option("PREFIX", change_.name, "Only names that start with this");
    list.add_flag("--names", only_names_, "Print nothing but the names");
    AddNamed("show", "Show a bundle, its holders and its tensors", [this](const Context& context) {
      return Show(context, change_.name, show_all_);
    }).add_flag("--all", show_all_, "List every tensor on a line of its own");
    AddNamed("digest", "Print what identifies a bundle's content on any daemon",
             [this](const Context& context) { return Digest(context, change_.name); });
  }

  void AddPut() {
    CLI::App& put =
        AddNamed("put", "Upload any file and publish its bytes",
                 [this](const Context& context) { return Put(context, change_, path_); });
    put.add_option("FILE", path_, "The file to read; - for standard input")->required();
    AddDevice(put);
    AddExpectedVersion(put);
  }

  void AddLoad() {
    CLI::App& load =
        AddNamed("load", "Publish a model or a checkpoint",
                 [this](const Context& context) { return Load(context, change_, path_, load_); });
    load.footer("Ctrl-C cancels, and leaves the name as it was.");
    load.add_option("SOURCE", path_,
                    "A model's folder, a safetensors, GGUF or .npy file, or an index of shards; "
                    "relative to a model root of the daemon, or absolute inside one. Or "
                    "ORG/NAME[@REVISION] in a Hugging Face cache there. Or a URL beneath a root: "
                    "hf://ORG/NAME[@REVISION], s3://BUCKET/KEY, https://HOST/PATH or "
                    "gpumemd://HOST:PORT/NAME. Or - for one file on standard input")
        ->required();
    load.add_flag("--upload", load_.upload, "Read SOURCE here, and send its tensors");
    load.add_flag("--follow", load_.follow, "Copy the other daemon's later versions too");
    load.add_flag("--force", load_.force, "Make a new version even if the bytes are the same");
    AddDevice(load);
    AddExpectedVersion(load);
    AddRead(load, "--metadata", "Add to the files' metadata; repeatable", "KEY=VALUE",
            [this](const std::string& text) {
              const std::size_t equals = text.find('=');
              load_.metadata[text.substr(0, equals)] = text.substr(equals + 1);
              return equals != std::string::npos;
            })
        ->take_all()
        ->type_name("KEY=VALUE");
  }

  void AddGet() {
    CLI::App& get =
        AddNamed("get", "Write a bundle to a file or a folder",
                 [this](const Context& context) { return Get(context, change_.name, get_); });
    get.footer("What put published comes back as it went, whatever the ending.");
    get.add_option("FILE", get_.file,
                   "Ending in .safetensors, .gguf or .npy; a new or empty folder for a whole "
                   "model; - for standard output")
        ->required();
    get.add_option("--format", get_.format, "The format, whatever the ending")
        ->check(CLI::IsMember({"safetensors", "gguf", "npy", "raw", "folder"}));
    get.add_option("--tensor", get_.tensor, "Write only this tensor")->type_name("TENSOR");
  }

  void AddManaging() {
    CLI::App& move = AddNamed("move", "Move a bundle that nobody has mapped to another device",
                              [this](const Context& context) { return Move(context, change_); });
    move.add_option("DEVICE", change_.device, "Such as cpu (default: where it was published)");
    AddExpectedVersion(move);

    AddNamed("lock", "Wake a bundle, and keep it on its device",
             [this](const Context& context) { return Lock(context, change_.name, true); });
    AddNamed("unlock", "Let a locked bundle be evicted again",
             [this](const Context& context) { return Lock(context, change_.name, false); });
    CLI::App& demote =
        AddNamed("demote", "Evict a bundle that nobody uses now",
                 [this](const Context& context) { return Demote(context, change_, to_disk_); });
    demote.add_flag("--disk", to_disk_, "Leave host memory too");
    AddExpectedVersion(demote);

    CLI::App& wait = AddNamed("wait", "Wait until a bundle exists", [this](const Context& context) {
      wait_.timeout = timeout_;
      return Wait(context, change_.name, wait_);
    });
    wait.footer("--timeout ends the wait, with exit status 8.");
    AddNumber(wait, "--after-version", wait_.after_version, "Wait for any other version than this")
        ->type_name("VERSION")
        ->excludes(
            wait.add_flag("--next", wait_.next, "Wait for any other version than the current"));

    AddRemove();
  }

  // CLI11 would take the name "[a,b]" for two in an argument that is a list. So the names after the
  // first are the words that it leaves over.
  void AddRemove() {
    CLI::App& remove =
        Add("rm", "Unpublish bundles", [this](const Context& context) -> absl::Status {
          std::vector<std::string> names = {change_.name};
          for (const std::string& word : app_.remaining()) {
            if (word.starts_with('-')) {
              return Error(Reason::kInvalidArgument, "unknown option {}; see --help", Quote(word));
            }
            names.push_back(word);
          }
          return Remove(context, names, change_.expected_version);
        });
    remove.add_option("NAME", change_.name, "A bundle's name; more may follow")->required();
    remove.allow_extras()->preparse_callback([this](std::size_t) { app_.allow_extras(); });
    AddExpectedVersion(remove);
  }

  void AddMonitoring() {
    Add("status", "Show who holds the memory: tenants, bundles and leases", Status);
    CLI::App& top = Add("top", "Show the same live",
                        [this](const Context& context) { return Top(context, top_); });
    AddSeconds(top, "--interval", top_.interval, "The time between updates (default: 1)");
    AddNumber(top, "-n,--count", top_.count,
              "How many updates (default: until Ctrl-C on a terminal, and otherwise one)")
        ->type_name("N");

    CLI::App& end = Add("end-lease", "End a client's lease, as an admin",
                        [this](const Context& context) { return EndLease(context, lease_); });
    AddNumber(end, "ID", lease_, "The lease, as status shows it")->required();

    AddUnconnected("health", "Succeed if the daemon is serving", [this] {
      return Health(target_, await_health_);
    }).add_flag("--wait", await_health_, "Wait until it is, for as long as --timeout");
    AddUnconnected("doctor", "Check this host and the way to the daemon, and say what to change",
                   [this] {
                     target_.options.timeout = timeout_.value_or(std::chrono::seconds(10));
                     return Doctor(target_);
                   });
  }

  void AddBench() {
    CLI::App& bench = Add("bench", "Measure transfers, calls and work on the device",
                          [this](const Context& context) -> absl::Status {
                            ASSIGN_OR_RETURN(bench_.size, ParseSize(size_));
                            return Bench(context, bench_);
                          });
    bench.add_option("--size", size_, "How much to transfer (default: 1GiB)")->type_name("SIZE");
    bench.add_option("--device", bench_.device, "The device to use, if not the default device")
        ->type_name("DEVICE");
    bench
        .add_option("--only", bench_.parts, "The parts to run, separated by commas (default: all)")
        ->delimiter(',')
        ->check(CLI::IsMember(bench_.parts));
    bench.add_option("--runs", bench_.runs, "Runs to take the median of (default: 5)")
        ->check(CLI::Range(1, 1000));
  }

  void AddCompletion() {
    const auto print = [this] { return PrintDocument(shell_); };
    AddUnconnected("completion", "Print the completions for a shell", print)
        .add_option("SHELL", shell_, "The shell")
        ->required()
        ->check(CLI::IsMember({"bash", "zsh", "fish"}));
  }

  CLI::App app_{"Inspects a gpumemd daemon, and moves models and files in and out of it.",
                "gpumemctl"};
  std::function<absl::Status()> command_;
  Target target_;
  std::optional<milliseconds> timeout_;
  Change change_;  // Commands that change nothing take their name from here too.
  std::string path_;
  bool only_names_ = false;
  bool show_all_ = false;
  bool await_health_ = false;
  bool to_disk_ = false;
  LoadOptions load_;
  GetArguments get_;
  WaitArguments wait_;
  TopArguments top_;
  std::uint64_t lease_ = 0;
  BenchArguments bench_{};
  std::string size_ = "1GiB";
  std::string shell_;
};

}  // namespace
}  // namespace gpumemd::cli

int main(int argc, char** argv) try {
  std::setlocale(LC_CTYPE, "C.UTF-8");  // Names are UTF-8, whatever the user's locale.
  return gpumemd::cli::CommandLine().Run(argc, argv);
} catch (const std::exception& error) {
  std::cerr << "gpumemctl: " << error.what() << '\n';
  return EXIT_FAILURE;
}
