#include "server/persistence/disk_accounts.h"

#include <algorithm>

#include "common/size.h"
#include "common/status.h"

namespace gpumemd::server {

void DiskAccounts::SetQuotas(std::map<std::string, std::uint64_t> quotas) {
  const std::lock_guard lock(mutex_);
  quotas_ = std::move(quotas);
}

std::uint64_t DiskAccounts::LimitOf(const std::string& tenant) const {
  const std::lock_guard lock(mutex_);
  const auto quota = quotas_.find(tenant);
  return quota == quotas_.end() ? limit_ : std::min(quota->second, limit_);
}

std::uint64_t DiskAccounts::UsedBy(const std::string& tenant) const {
  const std::lock_guard lock(mutex_);
  const auto used = used_.find(tenant);
  return used == used_.end() ? 0 : used->second;
}

absl::Status DiskAccounts::ExpectRoom(const std::string& tenant, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  return CheckLimits(tenant, bytes);
}

absl::Status DiskAccounts::Reserve(const std::string& tenant, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckLimits(tenant, bytes));
  used_[tenant] += bytes;
  total_ += bytes;
  return absl::OkStatus();
}

absl::Status DiskAccounts::CheckLimits(const std::string& tenant, std::uint64_t bytes) {
  if (const auto quota = quotas_.find(tenant);
      quota != quotas_.end() && used_[tenant] + bytes > quota->second) {
    return Error(Reason::kLimitExceeded,
                 "tenant {} would pass its disk_quota of {}; unpublish bundles to make room",
                 Quote(tenant), FormatSize(quota->second));
  }
  if (total_ + bytes > limit_) {
    return Error(
        Reason::kLimitExceeded,
        "the state folder would pass its --state-limit of {}; unpublish bundles to make room",
        FormatSize(limit_));
  }
  return absl::OkStatus();
}

void DiskAccounts::Adjust(const std::string& tenant, std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  used_[tenant] += bytes;
  total_ += bytes;
}

}  // namespace gpumemd::server
