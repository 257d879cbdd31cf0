#include "server/rpc/endpoint.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>
#include <memory>

#include "common/status.h"

namespace gpumemd::server {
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

// The kernel drops the lock however its holder dies, so a restart needs no clean-up. The file is
// never removed: two daemons could then each lock a different one.
absl::StatusOr<UniqueFd> LockSocketPath(const std::string& path) {
  RETURN_IF_ERROR(MakeDirectory(fs::path(path).parent_path()));
  const std::string lock_path = path + ".lock";
  UniqueFd lock(::open(lock_path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock) return SystemError("cannot create " + lock_path);
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return SystemError("cannot lock " + lock_path);
    return Error(Reason::kBusy, "another gpumemd is serving there");
  }
  std::error_code ignored;
  if (const auto status = fs::symlink_status(path, ignored);
      fs::exists(status) && !fs::is_socket(status)) {
    return Error(Reason::kBusy, "something that is not a socket is there");
  }
  // gRPC would take the path from any listener.
  if (ConnectUnix(path, SOCK_STREAM).ok()) {
    return Error(Reason::kBusy, "another program is serving there");
  }
  return lock;
}

bool IsLoopback(const addrinfo& info) {
  if (info.ai_family == AF_INET) {
    const in_addr& ip = reinterpret_cast<const sockaddr_in*>(info.ai_addr)->sin_addr;
    return ntohl(ip.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(info.ai_addr)->sin6_addr);
}

// Tries each IP address of the host. gRPC is content if it gets any one, and does not say why not.
absl::Status CheckPort(const Address& address, bool insecure) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port());
  if (const int error = ::getaddrinfo(address.host().c_str(), port.c_str(), &hints, &found)) {
    return Error(Reason::kInvalidArgument, "cannot resolve the host: {}", ::gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
  for (const addrinfo* info = found; info != nullptr; info = info->ai_next) {
    if (!insecure && !IsLoopback(*info)) {
      return Error(Reason::kInvalidArgument,
                   "it is not a loopback address, and anyone who reached it could read and change "
                   "all published memory; pass --insecure to accept that");
    }
  }
  absl::Status result = absl::UnknownError("");
  for (const addrinfo* info = found; info != nullptr; info = info->ai_next) {
    const UniqueFd probe(::socket(info->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    ::setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (::bind(probe.get(), info->ai_addr, info->ai_addrlen) == 0) {
      result = absl::OkStatus();
    } else if (errno == EADDRINUSE) {
      return Error(Reason::kBusy, "the port is in use");
    } else if (!result.ok()) {
      result = SystemError("cannot bind it");
    }
  }
  return result;
}

}  // namespace

absl::StatusOr<Endpoint> Endpoint::Claim(std::string_view text, bool insecure) {
  ASSIGN_OR_RETURN(Address address, Address::Parse(text));
  const std::string context = "cannot listen on " + address.ToString();
  if (!address.is_unix()) {
    RETURN_IF_ERROR(Annotate(CheckPort(address, insecure), context));
    return Endpoint(std::move(address), UniqueFd());
  }
  auto lock = LockSocketPath(address.path());
  RETURN_IF_ERROR(Annotate(lock.status(), context));
  return Endpoint(std::move(address), *std::move(lock));
}

}  // namespace gpumemd::server
