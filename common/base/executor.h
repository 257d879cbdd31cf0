#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "common/base/status.h"

namespace gpumemd {

// Returns an error where std::jthread would throw one, as at a limit on processes.
StatusOr<std::jthread> StartThread(std::function<void(std::stop_token)> body);

// Runs tasks that may block, each at once: a task that finds no idle thread gets a new one, and
// threads that stay idle end. Thread-safe.
class Executor {
 public:
  // For tasks of microseconds, a thread that has run one should spin for the next before it sleeps.
  enum class Idling : std::uint8_t { kSleep, kSpinFirst };

  explicit Executor(Idling idling = Idling::kSleep) : idling_(idling) {}
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor() { Stop(); }

  // An error means that no thread could be started: the task then waits for one that runs.
  Status Run(std::function<void()> task);

  // Sets stopping() and waits for all tasks, those that they start included.
  void Stop();
  // Whether tasks should skip what they have not begun.
  bool stopping() const { return stopping_; }

 private:
  using Threads = std::list<std::jthread>;

  void Work(Threads::iterator self);

  const Idling idling_;
  std::atomic<bool> stopping_ = false;
  std::atomic<std::size_t> task_count_ = 0;  // For threads that spin.

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable task_added_;
  std::condition_variable thread_ended_;
  std::deque<std::function<void()>> tasks_;
  std::size_t idle_ = 0;
  std::size_t spinning_ = 0;  // Of those.
  Threads threads_;
  std::jthread last_ended_;  // Joined by the next thread to end.
};

}  // namespace gpumemd
