// Bounds the daemon's own heap, which quotas on devices do not see.

#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"

namespace gpumemd::server {

// The bytes that the daemon may spend on remembering one owner's things. Thread-safe.
class Budget {
 public:
  // `owner` is for messages, and must be a constant.
  Budget(std::string_view owner, std::uint64_t limit, std::shared_ptr<Budget> parent = nullptr)
      : owner_(owner), limit_(limit), parent_(std::move(parent)) {}

  // Three quarters of `whole`, so that one owner cannot leave the others nothing.
  static std::shared_ptr<Budget> ShareOf(std::shared_ptr<Budget> whole, std::string_view owner);

 private:
  friend class Charge;

  const std::string_view owner_;
  const std::uint64_t limit_;
  const std::shared_ptr<Budget> parent_;  // Is charged too.
  std::atomic<std::uint64_t> spent_ = 0;
};

// Bytes of a budget, refunded when this is destroyed. Not thread-safe.
class Charge {
 public:
  // Without a budget, nothing is refused.
  explicit Charge(std::shared_ptr<Budget> budget) : budget_(std::move(budget)) {}
  Charge() = default;
  Charge(Charge&& other) noexcept
      : budget_(std::move(other.budget_)), bytes_(std::exchange(other.bytes_, 0)) {}
  Charge& operator=(Charge other) noexcept;
  ~Charge() { Refund(bytes_); }

  // Fails with Reason::kLimitExceeded, and adds nothing, if the budget would be passed.
  absl::Status Add(std::uint64_t bytes);
  // Adds even past the budget, for what exists already.
  void Force(std::uint64_t bytes);
  void Refund(std::uint64_t bytes);
  // Moves the bytes to the budget of `other`, even past it.
  void MoveToBudgetOf(const Charge& other);

  std::uint64_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<Budget> budget_;
  std::uint64_t bytes_ = 0;
};

// Each tenant's budget. Thread-safe.
class TenantBudgets {
 public:
  explicit TenantBudgets(std::uint64_t limit) : limit_(limit) {}

  std::shared_ptr<Budget> Of(const std::string& tenant);

 private:
  const std::uint64_t limit_;
  std::mutex mutex_;  // Guards what follows.
  std::map<std::string, std::shared_ptr<Budget>> budgets_;
};

}  // namespace gpumemd::server
