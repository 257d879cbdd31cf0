#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "server/engine/engine.h"

namespace gpumemd::server {

// Keeps each name that follows another daemon's up to date, on a thread of its own, for as long as
// its current version says so.
class Followers {
 public:
  // A tenant's model roots as they are now.
  using RootsOf = std::function<std::vector<std::string>(const std::string& tenant)>;

  // `engine` must outlive this.
  Followers(Engine& engine, RootsOf roots_of) : engine_(engine), roots_of_(std::move(roots_of)) {}

  // Starts the supervisor, and resumes following the names that an earlier daemon followed.
  absl::Status Start();

 private:
  struct Follower {
    // These two are guarded by mutex_. `renewed` says that a load has asked to follow the name
    // since the thread last looked, so that the thread must not end.
    bool renewed = false;
    bool ended = false;
    std::jthread thread;
  };
  struct Seen;

  void Supervise(const std::stop_token& stop);
  void Follow(const BundleTable::Key& key, Follower& self, const std::stop_token& stop);
  // Waits a while for the origin to have another version than the one seen, and then copies it.
  absl::Status Step(const BundleTable::Key& key, Seen& seen, Interrupt interrupt);

  Engine& engine_;
  const RootsOf roots_of_;

  std::mutex mutex_;
  std::map<BundleTable::Key, Follower> followers_;  // Only for the supervisor.
  std::jthread supervisor_;
};

}  // namespace gpumemd::server
