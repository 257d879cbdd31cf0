#include "server/tenancy/budget.h"

#include "common/size.h"
#include "common/status.h"

namespace gpumemd::server {

std::shared_ptr<Budget> Budget::ShareOf(std::shared_ptr<Budget> whole, std::string_view owner) {
  const std::uint64_t limit = whole->limit_ / 4 * 3;
  return std::make_shared<Budget>(owner, limit, std::move(whole));
}

Charge& Charge::operator=(Charge other) noexcept {
  std::swap(budget_, other.budget_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

absl::Status Charge::Add(std::uint64_t bytes) {
  Force(bytes);
  for (const Budget* budget = budget_.get(); budget != nullptr; budget = budget->parent_.get()) {
    if (budget->spent_ <= budget->limit_) continue;
    Refund(bytes);
    return Error(Reason::kLimitExceeded,
                 "the daemon's bookkeeping for {} would pass {}, which the limit bookkeeping_bytes "
                 "allows; release handles, events or plans, or unpublish bundles",
                 budget->owner_, FormatSize(budget->limit_));
  }
  return absl::OkStatus();
}

void Charge::Force(std::uint64_t bytes) {
  bytes_ += bytes;
  for (Budget* budget = budget_.get(); budget != nullptr; budget = budget->parent_.get()) {
    budget->spent_ += bytes;
  }
}

void Charge::MoveToBudgetOf(const Charge& other) {
  Charge moved(other.budget_);
  moved.Force(bytes_);
  *this = std::move(moved);
}

void Charge::Refund(std::uint64_t bytes) {
  bytes_ -= bytes;
  for (Budget* budget = budget_.get(); budget != nullptr; budget = budget->parent_.get()) {
    budget->spent_ -= bytes;
  }
}

std::shared_ptr<Budget> TenantBudgets::Of(const std::string& tenant) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Budget>& budget = budgets_[tenant];
  if (!budget) budget = std::make_shared<Budget>("the tenant", limit_);
  return budget;
}

}  // namespace gpumemd::server
