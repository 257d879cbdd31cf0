#include "client/cpp/private_socket.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include <mutex>
#include <set>

namespace gpumemd::internal {

// Global, as fork is.
struct PrivateSocket::Registry {
  static Registry& Get() {
    static Registry& registry = *new Registry;
    return registry;
  }

  Registry() {
    ::pthread_atfork([] { Get().mutex.lock(); }, [] { Get().mutex.unlock(); },
                     [] {
                       for (PrivateSocket* socket : Get().sockets) socket->CloseInChild();
                       Get().mutex.unlock();
                     });
  }

  std::mutex mutex;
  std::set<PrivateSocket*> sockets;
};

PrivateSocket::PrivateSocket(UniqueFd socket) : socket_(std::move(socket)) {
  const std::lock_guard lock(Registry::Get().mutex);
  Registry::Get().sockets.insert(this);
}

PrivateSocket::~PrivateSocket() {
  const std::lock_guard lock(Registry::Get().mutex);
  Registry::Get().sockets.erase(this);
}

int PrivateSocket::Lend() {
  const std::lock_guard lock(Registry::Get().mutex);
  return lent_ = ::fcntl(get(), F_DUPFD_CLOEXEC, 0);
}

void PrivateSocket::CloseInChild() {
  // The borrower may have closed the duplicate, and its number may be another file's by now.
  struct stat own{};
  struct stat lent{};
  if (::fstat(get(), &own) == 0 && ::fstat(lent_, &lent) == 0 && own.st_dev == lent.st_dev &&
      own.st_ino == lent.st_ino) {
    ::close(lent_);
  }
  socket_ = {};
}

}  // namespace gpumemd::internal
