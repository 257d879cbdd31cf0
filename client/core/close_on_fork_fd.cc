#include "client/core/close_on_fork_fd.h"

#include <pthread.h>
#include <sys/stat.h>

#include <mutex>
#include <set>

namespace gpumemd::core {

// Global, as fork is.
struct CloseOnForkFd::Registry {
  static Registry& Get() {
    static Registry& registry = *new Registry;
    return registry;
  }

  Registry() {
    ::pthread_atfork([] { Get().mutex.lock(); }, [] { Get().mutex.unlock(); },
                     [] {
                       for (CloseOnForkFd* file : Get().files) file->CloseInChild();
                       ++Get().forks;
                       Get().mutex.unlock();
                     });
  }

  std::uint64_t forks = 0;  // Changed only while the process has one thread.
  std::mutex mutex;
  std::set<CloseOnForkFd*> files;
};

CloseOnForkFd::CloseOnForkFd(UniqueFd file) : file_(std::move(file)) {
  const std::lock_guard lock(Registry::Get().mutex);
  Registry::Get().files.insert(this);
}

CloseOnForkFd::~CloseOnForkFd() {
  const std::lock_guard lock(Registry::Get().mutex);
  Registry::Get().files.erase(this);
}

int CloseOnForkFd::Lend() {
  const std::lock_guard lock(Registry::Get().mutex);
  return lent_ = DuplicateFd(get()).release();
}

std::uint64_t CloseOnForkFd::Forks() { return Registry::Get().forks; }

void CloseOnForkFd::CloseInChild() {
  // The borrower may have closed the duplicate, and its number may be another file's by now.
  struct stat own{};
  struct stat lent{};
  if (::fstat(get(), &own) == 0 && ::fstat(lent_, &lent) == 0 && own.st_dev == lent.st_dev &&
      own.st_ino == lent.st_ino) {
    ::close(lent_);
  }
  file_ = {};
}

}  // namespace gpumemd::core
