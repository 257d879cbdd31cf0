#include "common/unix_listener.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>

#include "common/base/address.h"
#include "common/base/descriptor_socket.h"
#include "common/status.h"

namespace gpumemd {
namespace {

namespace fs = std::filesystem;

absl::Status MakeDirectory(const fs::path& directory) {
  if (directory == DefaultSocketDirectory()) {
    ::mkdir(directory.c_str(), ::geteuid() == 0 ? 0755 : 0700);
    if (IsOwnDirectory(directory)) return absl::OkStatus();
    return Error(Reason::kSystemError, "{} is not a directory that only this user can write to",
                 directory.string());
  }
  std::error_code error;
  fs::create_directories(directory, error);
  return error ? SystemError("cannot make its directory", error.value()) : absl::OkStatus();
}

}  // namespace

// The kernel drops the lock however its holder dies. The file is never removed: two servers could
// then each lock a different one.
absl::StatusOr<UniqueFd> LockSocketPath(const std::string& path, std::string_view server) {
  RETURN_IF_ERROR(MakeDirectory(fs::path(path).parent_path()));
  const std::string name = path + ".lock";
  UniqueFd lock(::open(name.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock) return SystemError("cannot create " + name);
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return SystemError("cannot lock " + name);
  const auto socket = ConnectUnix(path, SOCK_STREAM);
  const pid_t process = socket.ok() ? PeerProcess(socket->get()) : 0;
  return Error(Reason::kBusy, "another {} is serving there{}", server,
               process > 0 ? fmt::format(", as process {}", process) : "");
}

absl::StatusOr<UniqueFd> ListenUnix(const std::string& path, int type, mode_t mode,
                                    std::optional<gid_t> group) {
  ASSIGN_OR_RETURN(const sockaddr_un address, UnixSocketAddress(path));
  std::error_code ignored;
  if (const auto status = fs::symlink_status(path, ignored); fs::exists(status)) {
    if (!fs::is_socket(status)) return Error(Reason::kBusy, "{} exists and is no socket", path);
    if (ConnectUnix(path, type).ok()) {
      return Error(Reason::kBusy, "another program serves {}", path);
    }
    ::unlink(path.c_str());
  }
  UniqueFd socket(::socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return SystemError("cannot bind " + path);
  }
  // Nobody can connect before it listens.
  if (group && ::lchown(path.c_str(), -1, *group) != 0) {
    return SystemError(fmt::format("cannot give {} to group {}", path, *group));
  }
  if (::chmod(path.c_str(), mode) != 0 || ::listen(socket.get(), SOMAXCONN) != 0) {
    return SystemError("cannot open " + path + " to clients");
  }
  return socket;
}

}  // namespace gpumemd
