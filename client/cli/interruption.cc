#include "client/cli/interruption.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace gpumemd::cli {
namespace {

// Global, as signals are. A handler may do little more than post a semaphore.
sem_t wake_up;
std::atomic<bool> interrupted;

void Handle(int /*signal*/) {
  interrupted = true;
  ::sem_post(&wake_up);
}

}  // namespace

Interruption::Interruption() {
  ::sem_init(&wake_up, 0, 0);
  watcher_ = std::jthread([this] {
    TEMP_FAILURE_RETRY(::sem_wait(&wake_up));
    if (interrupted) source_.request_stop();
  });
  struct sigaction action = {};
  action.sa_handler = Handle;
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  ::sigaction(SIGINT, nullptr, &previous_);
  // A shell makes its background jobs ignore the signal.
  if (previous_.sa_handler != SIG_IGN) ::sigaction(SIGINT, &action, nullptr);
}

Interruption::~Interruption() {
  ::sigaction(SIGINT, &previous_, nullptr);
  ::sem_post(&wake_up);
}

void Interruption::PassOn() {
  if (interrupted) std::raise(SIGINT);
}

}  // namespace gpumemd::cli
