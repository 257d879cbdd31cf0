// gpumemd-keeper: holds the descriptors of published bundles, so that they outlive the daemon.

#include <getopt.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "common/address.h"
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

absl::Status Serve(std::string_view listen) {
  const sigset_t stop_signals = PrepareServerProcess({SIGINT, SIGTERM});
  const UniqueFd stop(::signalfd(-1, &stop_signals, SFD_CLOEXEC));
  std::ignore = std::signal(SIGHUP, SIG_IGN);  // The loss of a terminal is not worth the bundles.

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
  constexpr std::array<option, 4> kOptions = {{{"listen", required_argument, nullptr, 'l'},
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
  if (flag != -1 || optind < argc || listen == nullptr) {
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
