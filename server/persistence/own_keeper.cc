#include "server/persistence/own_keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>

#include "common/status.h"

namespace gpumemd::server {
namespace {

std::string KeeperProgram() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored)
      .replace_filename("gpumemd-keeper");
}

}  // namespace

absl::StatusOr<std::unique_ptr<OwnKeeper>> OwnKeeper::For(int listener, bool inherits) {
  ASSIGN_OR_RETURN(auto rendezvous, keeper::Rendezvous::Of(listener));
  ASSIGN_OR_RETURN(auto credentials, keeper::Rendezvous::Credentials(listener));
  return std::unique_ptr<OwnKeeper>(
      new OwnKeeper(std::move(rendezvous), std::move(credentials), inherits));
}

OwnKeeper::OwnKeeper(keeper::Rendezvous rendezvous, std::vector<UniqueFd> credentials,
                     bool inherits)
    : rendezvous_(std::move(rendezvous)),
      credentials_(std::move(credentials)),
      program_(KeeperProgram()),
      looks_first_(inherits) {}

absl::StatusOr<KeeperLink> OwnKeeper::Connect() {
  if (std::exchange(looks_first_, true)) {
    if (absl::StatusOr<UniqueFd> found = rendezvous_.Connect(); found.ok()) {
      absl::StatusOr<KeeperLink> link = KeeperLink::Greet(*std::move(found), credentials_);
      // An orphan that holds nothing may have been about to exit.
      if (ReasonOf(link.status()) != Reason::kUnreachable) return link;
    }
  }
  ASSIGN_OR_RETURN(UniqueFd socket, Spawn());
  absl::StatusOr<KeeperLink> link = KeeperLink::Greet(std::move(socket), credentials_);
  if (ReasonOf(link.status()) != Reason::kUnreachable) return link;
  return Error(Reason::kSystemError, "{} exited at once; it must be of the daemon's release",
               program_);
}

absl::StatusOr<UniqueFd> OwnKeeper::Spawn() {
  // The last one has ended, or never got far enough to be found.
  if (child_ != 0 && ::kill(child_, SIGKILL) == 0) ::waitpid(child_, nullptr, 0);
  child_ = 0;

  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError("cannot make a socket");
  }
  UniqueFd ours(ends[0]);
  const UniqueFd theirs(ends[1]);

  // It must outlive the daemon's terminal and process group, and hold none of its pipes or devices.
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  ::posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  ::posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  ::posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);

  std::string program = program_;
  std::string flag = fmt::format("--{}", keeper::kPrivateFlag);
  const std::array<char*, 3> arguments = {program.data(), flag.data(), nullptr};
  const int error =
      ::posix_spawn(&child_, program.c_str(), &actions, &attributes, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  ::posix_spawnattr_destroy(&attributes);
  if (error == 0) return ours;
  return Error(Reason::kSystemError,
               "{}; install it beside gpumemd, or pass --keeper none to do without",
               MessageOf(SystemError("cannot start " + program_, error)));
}

void OwnKeeper::End() {
  // SIGKILL ends a paused one too, and a keeper has nothing to save.
  if (child_ != 0 && ::waitpid(child_, nullptr, WNOHANG) == 0) {
    ::kill(child_, SIGKILL);
    ::waitpid(std::exchange(child_, 0), nullptr, 0);
  } else if (const absl::StatusOr<UniqueFd> socket = rendezvous_.Connect(); socket.ok()) {
    ::kill(PeerProcess(socket->get()), SIGKILL);
    constexpr int kExitMs = 1000;
    pollfd closed{socket->get(), POLLIN};
    ::poll(&closed, 1, kExitMs);
  }
}

}  // namespace gpumemd::server
