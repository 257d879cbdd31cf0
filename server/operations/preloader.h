#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "server/engine/engine.h"

namespace gpumemd::server {

// Does in the background what nobody calls for: wakes the bundles that were locked before a reboot,
// and loads the declared models, in their order. Thread-safe.
class Preloader {
 public:
  // `engine` must outlive this.
  explicit Preloader(Engine& engine) : engine_(engine) {}

  absl::Status Start();
  // Replaces the declarations, or fails and changes none. One that has gone is unpublished.
  absl::Status Declare(std::vector<DeclaredModel> models);

 private:
  void Run(const std::stop_token& stop);
  void WakeLocked(Interrupt interrupt);
  void Retire(const DeclaredModel& old);
  absl::Status Apply(const DeclaredModel& model, Interrupt interrupt);

  Engine& engine_;
  std::vector<DeclaredModel> applied_;  // Only for the thread.

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable_any declared_;
  std::deque<DeclaredModel> replaced_;
  std::deque<DeclaredModel> pending_;
  std::deque<DeclaredModel> failed_;

  std::jthread thread_;
};

}  // namespace gpumemd::server
