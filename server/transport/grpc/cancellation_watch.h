#pragma once

#include <list>
#include <mutex>
#include <stop_token>
#include <thread>

#include "server/dispatch/call_context.h"

namespace gpumemd::server {

// Tells calls that stay open for long when their clients have gone. gRPC must be asked, as a thread
// that blocked in it would take turns at polling and slow all other calls. One thread asks for all,
// since a thousand that each woke to ask would keep an idle daemon busy. Thread-safe.
class CancellationWatch {
 public:
  CancellationWatch() : thread_([this](const std::stop_token& stop) { Run(stop); }) {}

  // Returns at `stop`, or when the call has been cancelled: within 100 ms, or within 2 ms for each
  // call that waits here if that is longer.
  void Wait(const CallContext& context, const std::stop_token& stop);

 private:
  struct Waiter {
    const CallContext& context;
    std::stop_source done;
  };

  void Run(const std::stop_token& stop);

  std::mutex mutex_;  // Guards what follows.
  std::list<Waiter> waiters_;
  std::jthread thread_;
};

}  // namespace gpumemd::server
