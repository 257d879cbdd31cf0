#include "common/process.h"

#include <sys/resource.h>
#include <sys/socket.h>

#include <cstddef>
#include <cstdlib>

#include "common/base/address.h"
#include "common/status.h"

namespace gpumemd {

sigset_t PrepareServerProcess(std::initializer_list<int> awaited) {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int signal : awaited) ::sigaddset(&signals, signal);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
  return signals;
}

std::size_t OpenFileLimit() {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur;
}

absl::Status NotifySupervisor(std::string_view state) {
  const char* name = std::getenv("NOTIFY_SOCKET");
  if (name == nullptr || *name == '\0') return absl::OkStatus();
  std::string path = name;
  if (path.starts_with('@')) path[0] = '\0';  // An abstract name.
  ASSIGN_OR_RETURN(const sockaddr_un address, UnixSocketAddress(path));
  const UniqueFd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const timeval timeout{.tv_sec = 1};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
  if (::sendto(socket.get(), state.data(), state.size(), 0,
               reinterpret_cast<const sockaddr*>(&address),
               offsetof(sockaddr_un, sun_path) + path.size()) < 0) {
    return SystemError("cannot send to $NOTIFY_SOCKET");
  }
  return absl::OkStatus();
}

}  // namespace gpumemd
