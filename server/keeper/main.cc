// gpumemd-keeper: holds the descriptors of published bundles, so that they outlive the daemon.

#include <fcntl.h>
#include <getopt.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "common/base/address.h"
#include "common/process.h"
#include "common/status.h"
#include "common/unix_listener.h"
#include "server/keeper/keeper.h"

namespace gpumemd::keeper {
namespace {

constexpr int kUsageError = 2;
constexpr const char* kUsage = R"(Keeps gpumemd's published bundles alive while gpumemd is down.
Usage: gpumemd-keeper --listen PATH

  --listen PATH  The Unix socket to give to gpumemd as --keeper (default: $GPUMEMD_KEEPER)
  --version      Print the version and exit
  --help         Print this and exit
)";

// Returns what becomes readable when it is time to end.
UniqueFd PrepareProcess() {
  const sigset_t stop_signals = PrepareServerProcess({SIGINT, SIGTERM});
  std::ignore = std::signal(SIGHUP, SIG_IGN);  // The loss of a terminal is not worth the bundles.
  return UniqueFd(::signalfd(-1, &stop_signals, SFD_CLOEXEC));
}

// For the daemon at the other end of standard input, which is told of a failure.
absl::Status ServePrivately() {
  const UniqueFd stop = PrepareProcess();
  ASSIGN_OR_RETURN(Packet hello, ReceivePacket(STDIN_FILENO));
  if (hello.descriptors.empty()) return Error(Reason::kInvalidArgument, "the hello has no socket");
  ASSIGN_OR_RETURN(Rendezvous rendezvous, Rendezvous::Of(hello.descriptors.front().get()));
  ASSIGN_OR_RETURN(const UniqueFd listener, rendezvous.Listen());

  Keeper keeper(listener.get(), stop.get(), std::move(rendezvous));
  ::fcntl(STDIN_FILENO, F_SETFL, O_NONBLOCK);
  keeper.Greet(UniqueFd(STDIN_FILENO), std::exchange(hello, {}));
  keeper.Run();
  return absl::OkStatus();
}

absl::Status Serve(std::string_view listen) {
  const UniqueFd stop = PrepareProcess();
  ASSIGN_OR_RETURN(const std::string path, SocketPathOf(listen));
  ASSIGN_OR_RETURN(const UniqueFd lock, LockSocketPath(path, "gpumemd-keeper"));
  ASSIGN_OR_RETURN(const UniqueFd listener, ListenUnix(path, SOCK_SEQPACKET, 0600));
  std::puts(("ready unix:" + path).c_str());
  std::ignore = std::fflush(stdout);
  NotifySupervisor("READY=1").IgnoreError();
  Keeper(listener.get(), stop.get()).Run();
  ::unlink(path.c_str());
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  constexpr std::array<option, 5> kOptions = {{{"listen", required_argument, nullptr, 'l'},
                                               {kPrivateFlag, no_argument, nullptr, 'p'},
                                               {"version", no_argument, nullptr, 'v'},
                                               {"help", no_argument, nullptr, 'h'},
                                               {}}};
  const char* listen = std::getenv("GPUMEMD_KEEPER");
  int flag = 0;
  while ((flag = ::getopt_long(argc, argv, "h", kOptions.data(), nullptr)) == 'l') listen = optarg;
  if (flag == 'v' || flag == 'h') {
    std::ignore = std::fputs(flag == 'h' ? kUsage : "gpumemd-keeper " GPUMEMD_VERSION "\n", stdout);
    return EXIT_SUCCESS;
  }
  if (flag == 'p') {
    const absl::Status status = ServePrivately();
    if (!status.ok()) SendPacket(STDIN_FILENO, ErrorPacket(FromAbseil(status))).IgnoreError();
    return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
  }
  if (flag != -1 || optind < argc || listen == nullptr || listen == std::string_view("none")) {
    std::ignore = std::fputs(kUsage, stderr);
    return kUsageError;
  }
  const absl::Status status = Serve(listen);
  if (status.ok()) return EXIT_SUCCESS;
  const std::string line = fmt::format("cannot listen on {}: {}\n", listen, MessageOf(status));
  std::ignore = std::fputs(line.c_str(), stderr);
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace gpumemd::keeper

int main(int argc, char** argv) { return gpumemd::keeper::Main(argc, argv); }
