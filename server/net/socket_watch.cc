#include "server/net/socket_watch.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>

namespace gpumemd::server {
namespace {

ino_t InodeOf(int socket) {
  struct stat info{};
  return ::fstat(socket, &info) == 0 ? info.st_ino : 0;
}

}  // namespace

SocketWatch::SocketWatch(int socket) : socket_(socket), inode_(InodeOf(socket)) {}

bool SocketWatch::IsOpen() const { return InodeOf(socket_) == inode_; }

void SocketWatch::Sever() const {
  if (IsOpen()) ::shutdown(socket_, SHUT_RDWR);
}

std::uint64_t SocketWatch::ReceivedBytes() const {
  tcp_info info{};
  socklen_t size = sizeof info;
  ::getsockopt(socket_, IPPROTO_TCP, TCP_INFO, &info, &size);
  return IsOpen() ? info.tcpi_bytes_received : 0;
}

}  // namespace gpumemd::server
