#include "server/rpc/acceptor.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/status.h"
#include "server/device/log.h"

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

Acceptor::Acceptor(std::vector<Source> sources)
    : sources_(std::move(sources)), thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void Acceptor::SeverAll() const {
  for (const auto& [socket, watch] : accepted_) watch.Sever();
}

void Acceptor::Run(const std::stop_token& stop) {
  std::vector<pollfd> waits;
  waits.reserve(sources_.size());
  for (const Source& source : sources_) waits.push_back({.fd = source.listener, .events = POLLIN});
  // Refuses new connections from then on, and wakes the poll.
  const std::stop_callback on_stop(stop, [this] {
    for (const Source& source : sources_) ::shutdown(source.listener, SHUT_RDWR);
  });
  while (!stop.stop_requested()) {
    ::poll(waits.data(), waits.size(), -1);
    for (const Source& source : sources_) {
      const int socket = ::accept4(source.listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (socket >= 0) {
        accepted_.insert_or_assign(socket, SocketWatch(socket));
        source.serve(socket);
      } else if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
        WriteLog(Level::kWarning, MessageOf(SystemError("cannot accept a connection")));
        std::this_thread::sleep_for(std::chrono::milliseconds(500));
      }
    }
  }
}

}  // namespace gpumemd::server
