#include "common/base/address.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/stat.h>

#include <charconv>
#include <filesystem>

#include "common/base/environment.h"
#include "common/base/status.h"

namespace gpumemd {
namespace {

constexpr const char* kAddressVariable = "GPUMEMD_ADDRESS";
constexpr std::string_view kSystemDirectory = "/run/gpumemd";

std::string SocketIn(std::string_view directory) { return Format("{}/gpumemd.sock", directory); }

bool IsLoopbackIp(const in_addr& ip) {
  return ntohl(ip.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

bool IsLoopbackIp(const in6_addr& ip) { return IN6_IS_ADDR_LOOPBACK(&ip); }

}  // namespace

StatusOr<Address> Address::Parse(std::string_view text) {
  const auto malformed = [text] {
    return Error(Reason::kInvalidArgument, "{} is not an address; write unix:PATH or HOST:PORT",
                 Quote(text));
  };
  Address address;
  if (text.starts_with("unix:") || text.starts_with('/')) {
    std::string_view path = text.starts_with('/') ? text : text.substr(5);
    if (path.starts_with("///")) path.remove_prefix(2);
    std::error_code error;
    address.path_ = std::filesystem::absolute(path, error);
    if (path.empty() || error) return malformed();
    RETURN_IF_ERROR(UnixSocketAddress(address.path_));
    return address;
  }

  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return malformed();
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find_first_of(":/ ") != std::string_view::npos) {
    return malformed();
  }
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data() + colon + 1, end, address.port_);
  if (host.empty() || error != std::errc() || rest != end) return malformed();
  address.host_ = host;
  return address;
}

bool Address::is_loopback() const {
  if (in_addr ip{}; ::inet_pton(AF_INET, host_.c_str(), &ip) == 1) return IsLoopbackIp(ip);
  if (in6_addr ip{}; ::inet_pton(AF_INET6, host_.c_str(), &ip) == 1) return IsLoopbackIp(ip);
  return ToLower(host_) == "localhost";
}

Address Address::WithPort(std::uint16_t port) const {
  Address address = *this;
  address.port_ = port;
  return address;
}

std::string Address::ToString() const {
  if (is_unix()) return "unix:" + path_;
  if (host_.find(':') != std::string::npos) return Format("[{}]:{}", host_, port_);
  return Format("{}:{}", host_, port_);
}

bool IsLoopback(const sockaddr& address) {
  return address.sa_family == AF_INET
             ? IsLoopbackIp(reinterpret_cast<const sockaddr_in&>(address).sin_addr)
             : IsLoopbackIp(reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
}

std::string DefaultSocketDirectory() {
  // Not XDG_RUNTIME_DIR: a daemon under cron or ssh and a client in a desktop would disagree.
  return ::geteuid() == 0 ? std::string(kSystemDirectory) : Format("/tmp/gpumemd-{}", ::geteuid());
}

bool IsOwnDirectory(const std::string& path) {
  struct stat info{};
  return ::lstat(path.c_str(), &info) == 0 && S_ISDIR(info.st_mode) && info.st_uid == ::geteuid() &&
         (info.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::string DefaultListenAddress() {
  return OrEnvironment({}, kAddressVariable, "unix:" + SocketIn(DefaultSocketDirectory()));
}

std::string DefaultConnectAddress() {
  if (std::string address = OrEnvironment({}, kAddressVariable); !address.empty()) return address;
  const std::string directory = DefaultSocketDirectory();
  const auto exists = [](const std::string& path) { return ::access(path.c_str(), F_OK) == 0; };
  // Anyone can make a directory in /tmp, so one that is not the user's own is never trusted.
  const bool use_own = !exists(directory) || IsOwnDirectory(directory);
  const bool only_system = !exists(SocketIn(directory)) && exists(std::string(kSystemDirectory));
  return "unix:" + SocketIn(use_own && !only_system ? directory : kSystemDirectory);
}

StatusOr<std::string> SocketPathOf(std::string_view text) {
  ASSIGN_OR_RETURN(const Address address,
                   Address::Parse(Format("{}{}", text.starts_with("unix:") ? "" : "unix:", text)));
  return address.path();
}

StatusOr<sockaddr_un> UnixSocketAddress(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return Error(Reason::kInvalidArgument,
                 "the socket path {} is too long: it has {} bytes, and at most {} fit", Quote(path),
                 path.size(), sizeof address.sun_path - 1);
  }
  path.copy(address.sun_path, path.size());
  return address;
}

StatusOr<UniqueFd> ConnectUnix(const std::string& path, int type) {
  ASSIGN_OR_RETURN(const sockaddr_un address, UnixSocketAddress(path));
  UniqueFd socket(::socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
  if (!socket) return SystemError("cannot make a socket");
  // Bounds the wait for a listener whose backlog is full.
  const timeval timeout{.tv_sec = 10};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  if (TEMP_FAILURE_RETRY(::connect(socket.get(), generic, sizeof address)) == 0) return socket;

  const int error = errno;
  std::error_code ignored;
  if (error == ENOENT) {
    return Error(Reason::kUnreachable, "there is no socket at {}; is gpumemd running?", path);
  }
  if (error == EACCES) {
    return Error(Reason::kUnreachable, "user {} has no permission to use the socket {}",
                 ::geteuid(), path);
  }
  if (error == ECONNREFUSED && !std::filesystem::is_socket(path, ignored)) {
    return Error(Reason::kUnreachable, "{} is not a socket", path);
  }
  if (error == ECONNREFUSED) {
    return Error(Reason::kUnreachable, "the socket {} is stale: its daemon has gone", path);
  }
  return MakeError(Reason::kUnreachable,
                   MessageOf(SystemError("cannot connect to " + path, error)));
}

}  // namespace gpumemd
