#include "client/cli/interruption.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace gpumemd::cli {
namespace {

// Global, as signals are. A handler may do little more than post a semaphore.
sem_t wake_up;
std::atomic<int> received;

void Handle(int signal) {
  received = signal;
  ::sem_post(&wake_up);
}

}  // namespace

Interruption::Interruption() {
  ::sem_init(&wake_up, 0, 0);
  watcher_ = std::jthread([this] {
    TEMP_FAILURE_RETRY(::sem_wait(&wake_up));
    if (received != 0) source_.request_stop();
  });
  struct sigaction action = {};
  action.sa_handler = Handle;
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    ::sigaction(kSignals[i], nullptr, &previous_[i]);
    // A shell makes its background jobs ignore Ctrl-C, and nohup its command SIGHUP.
    if (previous_[i].sa_handler != SIG_IGN) ::sigaction(kSignals[i], &action, nullptr);
  }
}

Interruption::~Interruption() {
  for (std::size_t i = 0; i < kSignals.size(); ++i)
    ::sigaction(kSignals[i], &previous_[i], nullptr);
  ::sem_post(&wake_up);
}

void Interruption::PassOn() {
  if (received != 0) std::raise(received);
}

}  // namespace gpumemd::cli
