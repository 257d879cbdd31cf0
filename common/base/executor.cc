#include "common/base/executor.h"

#include <chrono>
#include <csignal>
#include <system_error>
#include <utility>

#include "common/base/spinner.h"
#include "common/base/status.h"

namespace gpumemd {

StatusOr<std::jthread> StartThread(std::function<void(std::stop_token)> body) {
  // The thread inherits this mask, and so leaves signals to the program's own threads.
  sigset_t blocked;
  sigset_t before;
  ::sigfillset(&blocked);
  for (const int fault : {SIGBUS, SIGFPE, SIGILL, SIGSEGV}) ::sigdelset(&blocked, fault);
  ::pthread_sigmask(SIG_BLOCK, &blocked, &before);
  StatusOr<std::jthread> thread = std::jthread();
  try {
    thread = std::jthread(std::move(body));
  } catch (const std::system_error& error) {
    thread = SystemError("cannot start a thread", error.code().value());
  }
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

Status Executor::Run(std::function<void()> task) {
  const auto lock = LockBriefly(mutex_);
  tasks_.push_back(std::move(task));
  task_count_ = tasks_.size();
  if (tasks_.size() <= idle_) {
    if (tasks_.size() > spinning_) task_added_.notify_one();
    return OkStatus();
  }
  const auto self = threads_.emplace(threads_.end());
  auto thread = StartThread([this, self](const std::stop_token&) { Work(self); });
  if (!thread.ok()) {
    threads_.erase(self);
    return thread.status();
  }
  *self = *std::move(thread);
  return OkStatus();
}

void Executor::Stop() {
  std::jthread last;
  std::unique_lock lock(mutex_);
  stopping_ = true;
  task_added_.notify_all();
  thread_ended_.wait(lock, [this] { return threads_.empty(); });
  last = std::move(last_ended_);
}

void Executor::Work(Threads::iterator self) {
  constexpr std::chrono::seconds kIdleLifetime(2);
  std::jthread previous;
  Spinner spinner;
  std::unique_lock lock(mutex_);
  const auto locked_with_task = [&] {
    if (task_count_ > 0 && lock.try_lock() && tasks_.empty()) lock.unlock();
    return lock.owns_lock();
  };
  while (true) {
    ++idle_;
    if (idling_ == Idling::kSpinFirst && tasks_.empty()) {
      ++spinning_;
      lock.unlock();
      if (!spinner.Spin(locked_with_task)) lock.lock();
      --spinning_;
    }
    task_added_.wait_for(lock, kIdleLifetime, [this] { return !tasks_.empty() || stopping_; });
    --idle_;
    if (tasks_.empty()) break;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    task_count_ = tasks_.size();
    lock.unlock();
    task();
    task = nullptr;
    lock = LockBriefly(mutex_);
  }
  previous = std::exchange(last_ended_, std::move(*self));
  threads_.erase(self);
  thread_ended_.notify_all();
}

}  // namespace gpumemd
