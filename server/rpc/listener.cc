#include "server/rpc/listener.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>
#include <set>

#include "common/descriptor_socket.h"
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
absl::StatusOr<UniqueFd> Lock(const std::string& path) {
  UniqueFd lock(::open(path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock) return SystemError("cannot create " + path);
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return SystemError("cannot lock " + path);
  return Error(Reason::kBusy, "another gpumemd is serving there");
}

// Replaces a stale socket, and nothing else.
absl::StatusOr<UniqueFd> ListenUnix(const std::string& path, int type,
                                    const ListenOptions& options) {
  ASSIGN_OR_RETURN(const sockaddr_un address, UnixSocketAddress(path));
  std::error_code ignored;
  if (const auto status = fs::symlink_status(path, ignored); fs::exists(status)) {
    if (!fs::is_socket(status)) return Error(Reason::kBusy, "{} exists and is no socket", path);
    if (ConnectUnix(path, type).ok())
      return Error(Reason::kBusy, "another program serves {}", path);
    ::unlink(path.c_str());
  }
  UniqueFd socket(::socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return SystemError("cannot bind " + path);
  }
  // Nobody can connect before it listens.
  if (options.socket_group && ::lchown(path.c_str(), -1, *options.socket_group) != 0) {
    return SystemError(fmt::format("cannot give {} to group {}", path, *options.socket_group));
  }
  if (::chmod(path.c_str(), options.socket_mode) != 0 || ::listen(socket.get(), SOMAXCONN) != 0) {
    return SystemError("cannot open " + path + " to clients");
  }
  return socket;
}

bool IsLoopback(const addrinfo& info) {
  if (info.ai_family == AF_INET) {
    const in_addr& ip = reinterpret_cast<const sockaddr_in*>(info.ai_addr)->sin_addr;
    return ntohl(ip.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(info.ai_addr)->sin6_addr);
}

in_port_t& PortOf(const addrinfo& info) {
  return info.ai_family == AF_INET ? reinterpret_cast<sockaddr_in*>(info.ai_addr)->sin_port
                                   : reinterpret_cast<sockaddr_in6*>(info.ai_addr)->sin6_port;
}

// Accepted sockets inherit these. The kernel, and not gRPC, looks for peers that have vanished:
// gRPC's pings would also drop a local client that is paused in a debugger.
void ConfigureTcp(int socket) {
  const auto set = [socket](int level, int option, int value) {
    ::setsockopt(socket, level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 5);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 20'000);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(std::string_view address,
                                                         const ListenOptions& options) {
  ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
  std::unique_ptr<Listener> listener(new Listener(parsed));
  RETURN_IF_ERROR(
      Annotate(parsed.is_unix() ? listener->OpenUnix(options) : listener->OpenTcp(options),
               "cannot listen on " + parsed.ToString()));
  return listener;
}

Listener::~Listener() {
  if (address_.is_unix() && !sockets_.empty()) ::unlink(address_.path().c_str());
  if (descriptor_socket_) ::unlink(DescriptorSocketPath(address_.path()).c_str());
}

absl::Status Listener::OpenUnix(const ListenOptions& options) {
  const std::string& path = address_.path();
  RETURN_IF_ERROR(MakeDirectory(fs::path(path).parent_path()));
  ASSIGN_OR_RETURN(lock_, Lock(path + ".lock"));
  ASSIGN_OR_RETURN(UniqueFd socket, ListenUnix(path, SOCK_STREAM, options));
  sockets_.push_back(std::move(socket));
  ASSIGN_OR_RETURN(descriptor_socket_,
                   ListenUnix(DescriptorSocketPath(path), SOCK_SEQPACKET, options));
  return absl::OkStatus();
}

absl::Status Listener::OpenTcp(const ListenOptions& options) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(address_.host().c_str(), nullptr, &hints, &found)) {
    return Error(Reason::kInvalidArgument, "cannot resolve the host: {}", ::gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
  std::set<std::string> seen;  // A hosts file may list an address twice.
  absl::Status absent;
  for (addrinfo* info = found; info != nullptr; info = info->ai_next) {
    if (!seen.emplace(reinterpret_cast<const char*>(info->ai_addr), info->ai_addrlen).second)
      continue;
    if (!options.loopback_only.empty() && !IsLoopback(*info)) {
      return Error(Reason::kInvalidArgument, "it is not a loopback address, and {}",
                   options.loopback_only);
    }
    UniqueFd socket(::socket(info->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    ConfigureTcp(socket.get());
    PortOf(*info) = htons(address_.port());
    if (::bind(socket.get(), info->ai_addr, info->ai_addrlen) != 0 ||
        ::listen(socket.get(), SOMAXCONN) != 0) {
      if (errno == EADDRINUSE) return Error(Reason::kBusy, "the port is in use");
      absent = SystemError("cannot bind it");  // As "localhost" does where there is no IPv6.
      continue;
    }
    ::getsockname(socket.get(), info->ai_addr, &info->ai_addrlen);
    address_ = address_.WithPort(ntohs(PortOf(*info)));
    sockets_.push_back(std::move(socket));
  }
  return sockets_.empty() ? absent : absl::OkStatus();
}

}  // namespace gpumemd::server
