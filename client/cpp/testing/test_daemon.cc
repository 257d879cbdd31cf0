#include "gpumemd/test_daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "common/base/environment.h"
#include "common/base/unique_fd.h"
#include "common/status.h"
#include "gpumemd/client.h"

namespace gpumemd {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> CommandFor(const TestDaemonOptions& options, const std::string& directory,
                                    const std::string& tcp_address) {
  std::vector<std::string> command = {
      options.binary, "--backend=" + OrEnvironment(options.backend, "GPUMEMD_TEST_BACKEND", "auto"),
      "--listen=unix:" + directory + "/gpumemd.sock", "--listen=" + tcp_address};
  if (options.memory_limit) {
    command.push_back(fmt::format("--memory-limit={}", *options.memory_limit));
  }
  for (const std::string& root : options.model_roots) command.push_back("--model-root=" + root);
  if (!options.tenants.empty()) command.push_back("--tenants=" + directory + "/tenants.json");
  if (options.keeper) command.push_back("--keeper=" + directory + "/keeper.sock");
  command.insert(command.end(), options.arguments.begin(), options.arguments.end());
  return command;
}

std::vector<std::string> EnvironmentFor(const TestDaemonOptions& options) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    // These are flags for the user's own daemon: they may name its keeper, its tenants or its
    // ports.
    if (text.starts_with("GPUMEMD_")) continue;
    if (!options.environment.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  // The keeper that a daemon starts by default would outlive it.
  if (!options.keeper && !options.environment.contains("GPUMEMD_KEEPER")) {
    entries.emplace_back("GPUMEMD_KEEPER=none");
  }
  for (const auto& [name, value] : options.environment) {
    entries.push_back(fmt::format("{}={}", name, value));
  }
  return entries;
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (std::size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

// Empty if the writer ends, or stays silent, before it has written a line.
std::string ReadLine(int input) {
  constexpr int kTimeoutMs = 60'000;
  std::string line;
  pollfd readable{.fd = input, .events = POLLIN};
  char next = 0;
  while (TEMP_FAILURE_RETRY(::poll(&readable, 1, kTimeoutMs)) == 1 &&
         ::read(input, &next, 1) == 1) {
    if (next == '\n') return line;
    line += next;
  }
  return {};
}

constexpr int kNotExecuted = 127;

struct Child {
  pid_t pid;
  std::string first_line;  // Of its standard output.
};

// Its standard error is added to the log in `directory`.
absl::StatusOr<Child> Spawn(std::vector<std::string> command, std::vector<std::string> environment,
                            const std::string& directory) {
  const std::vector<char*> argv = Pointers(command);
  const std::vector<char*> envp = Pointers(environment);
  const std::string failure = "cannot start " + command[0];
  const UniqueFd log_file(
      ::open((directory + "/log").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  std::array<int, 2> pipe{};
  if (!log_file || ::pipe2(pipe.data(), O_CLOEXEC) != 0) return SystemError(failure);
  const UniqueFd output(pipe[0]);
  UniqueFd output_writer(pipe[1]);

  const pid_t pid = ::fork();
  if (pid < 0) return SystemError(failure);
  if (pid == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::dup2(output_writer.get(), STDOUT_FILENO);
    ::dup2(log_file.get(), STDERR_FILENO);
    ::execvpe(argv[0], argv.data(), envp.data());
    ::_exit(kNotExecuted);
  }
  output_writer = {};
  return Child{pid, ReadLine(output.get())};
}

}  // namespace

absl::StatusOr<std::unique_ptr<TestDaemon>> TestDaemon::Start(const TestDaemonOptions& options) {
  // Not $TMPDIR, which test runners make too long for a socket's path.
  std::string directory = "/tmp/gpumemd-test-XXXXXX";
  if (::mkdtemp(directory.data()) == nullptr) return SystemError("cannot create " + directory);
  std::unique_ptr<TestDaemon> daemon(new TestDaemon(options, directory));
  RETURN_IF_ERROR(daemon->Prepare());
  RETURN_IF_ERROR(daemon->Launch());
  return daemon;
}

absl::Status TestDaemon::Prepare() {
  options_.binary = OrEnvironment({}, "GPUMEMD_BINARY", options_.binary);
  if (!options_.tenants.empty() &&
      !(std::ofstream(directory_ + "/tenants.json") << options_.tenants << std::flush)) {
    return SystemError("cannot write the tenants file");
  }
  if (!options_.keeper) return absl::OkStatus();
  const std::string program = fs::path(options_.binary).replace_filename("gpumemd-keeper");
  ASSIGN_OR_RETURN(const Child keeper, Spawn({program, "--listen=" + directory_ + "/keeper.sock"},
                                             EnvironmentFor(options_), directory_));
  keeper_pid_ = keeper.pid;
  if (keeper.first_line.starts_with("ready")) return absl::OkStatus();
  return Error(Reason::kUnreachable, "{} is missing or did not start: {}", program, log());
}

absl::Status TestDaemon::Launch() {
  ASSIGN_OR_RETURN(const Child daemon, Spawn(CommandFor(options_, directory_, tcp_address_),
                                             EnvironmentFor(options_), directory_));
  pid_ = daemon.pid;
  exit_status_.reset();
  std::string ready;
  std::istringstream(daemon.first_line) >> ready >> address_ >> tcp_address_;
  if (ready == "ready") return absl::OkStatus();
  const int status = Wait(std::chrono::seconds(5));
  return Error(Reason::kUnreachable, "{} exited with status {}: {}", options_.binary, status,
               status == kNotExecuted ? "it was not found; set GPUMEMD_BINARY" : log());
}

absl::Status TestDaemon::Restart(int signal) {
  Stop(signal);
  return Launch();
}

TestDaemon::~TestDaemon() {
  if (pid_ > 0) Stop(SIGKILL);
  if (keeper_pid_ > 0) {
    ::kill(keeper_pid_, SIGKILL);
    TEMP_FAILURE_RETRY(::waitpid(keeper_pid_, nullptr, 0));
  }
  std::error_code ignored;
  fs::remove_all(directory_, ignored);
}

std::string TestDaemon::log() const {
  std::ostringstream text;
  text << std::ifstream(directory_ + "/log").rdbuf();
  return text.str();
}

absl::Status TestDaemon::CheckNothingInUse() const {
  ASSIGN_OR_RETURN(const Client client, Client::Connect(address_, {.token = token()}));
  // The daemon takes a moment to notice that a client or a mapping has gone.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  ASSIGN_OR_RETURN(Usage usage, client.GetUsage());
  while (usage.used_bytes > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    ASSIGN_OR_RETURN(usage, client.GetUsage());
  }
  if (usage.used_bytes == 0) return absl::OkStatus();
  std::string names;
  ASSIGN_OR_RETURN(const auto bundles, client.List());
  for (const BundleInfo& bundle : bundles) names += " " + Quote(bundle.name);
  return Error(Reason::kBusy, "the test leaked {} bytes: {} handle(s) and {} bundle(s){} are left",
               usage.used_bytes, usage.handles, usage.bundles, names);
}

int TestDaemon::Wait(std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!exit_status_) {
    int status = 0;
    if (const pid_t ended = ::waitpid(pid_, &status, WNOHANG); ended != 0) {
      exit_status_ = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    } else {
      if (std::chrono::steady_clock::now() > deadline) ::kill(pid_, SIGKILL);
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  return *exit_status_;
}

int TestDaemon::Stop(int signal) {
  if (!exit_status_) ::kill(pid_, signal);
  return Wait();
}

}  // namespace gpumemd
