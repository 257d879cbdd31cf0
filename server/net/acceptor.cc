#include "server/net/acceptor.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "common/base/descriptor_socket.h"
#include "common/process.h"
#include "common/status.h"
#include "server/log/log.h"

namespace gpumemd::server {

std::size_t UnprovenConnectionLimit() {
  return std::clamp<std::size_t>(OpenFileLimit() / 4, 1, 1024);
}

Acceptor::Acceptor(std::vector<Source> sources)
    : sources_(std::move(sources)), thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void Acceptor::SeverAll() const {
  for (const auto& [descriptor, accepted] : accepted_) accepted.socket.Sever();
}

void Acceptor::Run(const std::stop_token& stop) {
  // Refuses new connections from then on, and wakes the poll.
  const std::stop_callback on_stop(stop, [this] {
    for (const Source& source : sources_) ::shutdown(source.listener, SHUT_RDWR);
  });
  SilentConnections silent(UnprovenConnectionLimit());
  std::vector<pollfd> waits;
  while (!stop.stop_requested()) {
    waits.clear();
    for (const Source& source : sources_)
      waits.push_back({.fd = source.listener, .events = POLLIN});
    const int timeout_ms = silent.AppendWaits(waits);
    ::poll(waits.data(), waits.size(), timeout_ms);
    silent.Dispatch(std::span(waits).subspan(sources_.size()));
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      if (waits[i].revents != 0) Accept(sources_[i], silent);
    }
  }
}

void Acceptor::Accept(const Source& source, SilentConnections& silent) {
  UniqueFd socket(::accept4(source.listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) {
    if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
      WriteLog(Level::kWarning, MessageOf(SystemError("cannot accept a connection")));
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
    }
    return;
  }
  const pid_t peer = source.is_unix ? PeerProcess(socket.get()) : -1;
  if (source.is_unix && IsExcess(socket.get(), peer)) return;
  accepted_.insert_or_assign(socket.get(), Accepted{SocketWatch(socket.get()), peer});
  if (source.is_unix) {
    silent.Add(std::move(socket), peer, source.serve);
  } else {
    source.serve(socket.release());
  }
}

bool Acceptor::IsExcess(int socket, pid_t peer) const {
  constexpr int kConnectionsPerProcess = 128;
  constexpr std::size_t kManyFiles = 1 << 17;
  // A new descriptor is the lowest that is free.
  if (std::cmp_less(socket, std::min(OpenFileLimit() / 4 * 3, kManyFiles))) return false;
  int count = 0;
  return std::ranges::any_of(accepted_, [&](const auto& entry) {
    return entry.second.peer == peer && entry.second.socket.IsOpen() &&
           ++count == kConnectionsPerProcess;
  });
}

}  // namespace gpumemd::server
