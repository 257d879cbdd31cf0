#include "server/notify.h"

#include <sys/socket.h>

#include <cstddef>
#include <cstdlib>

#include "common/address.h"
#include "common/status.h"
#include "server/device/log.h"

namespace gpumemd::server {
namespace {

absl::Status Send(std::string path, std::string_view state) {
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

}  // namespace

void NotifySupervisor(std::string_view state) {
  const char* path = std::getenv("NOTIFY_SOCKET");
  if (path == nullptr || *path == '\0') return;
  if (const absl::Status status = Send(path, state); !status.ok()) {
    WriteLog(Level::kWarning, MessageOf(status));
  }
}

}  // namespace gpumemd::server
