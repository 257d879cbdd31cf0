#include "server/net/listener.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <set>

#include "common/base/descriptor_socket.h"
#include "common/status.h"
#include "common/unix_listener.h"

namespace gpumemd::server {
namespace {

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
  ASSIGN_OR_RETURN(lock_, LockSocketPath(path, "gpumemd"));
  ASSIGN_OR_RETURN(UniqueFd socket,
                   ListenUnix(path, SOCK_STREAM, options.socket_mode, options.socket_group));
  sockets_.push_back(std::move(socket));
  ASSIGN_OR_RETURN(descriptor_socket_, ListenUnix(DescriptorSocketPath(path), SOCK_SEQPACKET,
                                                  options.socket_mode, options.socket_group));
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
    if (!seen.emplace(reinterpret_cast<const char*>(info->ai_addr), info->ai_addrlen).second) {
      continue;
    }
    if (!options.loopback_only.empty() && !IsLoopback(*info->ai_addr)) {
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
