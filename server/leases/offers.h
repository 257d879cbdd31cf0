#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "server/sync/wait.h"
#include "server/tenancy/budget.h"

namespace gpumemd::server {

// A client's promise to let go of some bundles when the daemon recalls them, as soon as it does not
// use them.
struct Offer {
  using Clock = std::chrono::steady_clock;

  std::vector<std::string> names;
  bool in_use = false;
  Clock::time_point changed = {};
  // Expires when nobody waits for its bundles any more.
  std::weak_ptr<void> recall = {};
};

// One lease's offers, by the numbers that its client gives them. Thread-safe.
class Offers {
 public:
  Offers(std::uint64_t limit, std::shared_ptr<Budget> budget)
      : limit_(limit), charge_(std::move(budget)) {}

  // Makes an offer, or changes it. A recall of it stands.
  absl::Status Set(std::uint64_t id, std::vector<std::string> names, bool in_use);
  void Withdraw(std::uint64_t id);
  std::vector<Offer> List() const;

  // Recalls each offer that includes `name` and is not recalled yet, for as long as `recall` lives.
  void Recall(const std::string& name, const std::shared_ptr<void>& recall);
  // Waits until the recalled offers differ from `known`, or for the deadline, and returns them.
  absl::StatusOr<std::vector<std::uint64_t>> AwaitRecall(
      const absl::flat_hash_set<std::uint64_t>& known, Offer::Clock::time_point deadline,
      Interrupt interrupt);

 private:
  const std::uint64_t limit_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::condition_variable recalled_;
  std::map<std::uint64_t, Offer> offers_;
  Charge charge_;
};

}  // namespace gpumemd::server
