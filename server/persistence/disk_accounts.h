#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "absl/status/status.h"

namespace gpumemd::server {

// What each tenant has of the state folder, and what it may have. Thread-safe.
class DiskAccounts {
 public:
  explicit DiskAccounts(std::uint64_t limit) : limit_(limit) {}

  // A tenant without a quota has only the folder's limit. What one already has beyond its quota
  // stays.
  void SetQuotas(std::map<std::string, std::uint64_t> quotas);
  // The lesser of the limit and the tenant's quota.
  std::uint64_t LimitOf(const std::string& tenant) const;
  std::uint64_t UsedBy(const std::string& tenant) const;

  // Fails with kLimitExceeded if `bytes` more would pass the limit or the tenant's quota.
  absl::Status ExpectRoom(const std::string& tenant, std::uint64_t bytes);
  // Adds `bytes` to the tenant's account, unless ExpectRoom would fail.
  absl::Status Reserve(const std::string& tenant, std::uint64_t bytes);
  // Adds `bytes`, which may be negative, without checking the limits.
  void Adjust(const std::string& tenant, std::int64_t bytes);

 private:
  // Called with mutex_ held.
  absl::Status CheckLimits(const std::string& tenant, std::uint64_t bytes);

  const std::uint64_t limit_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::map<std::string, std::uint64_t> quotas_;
  std::map<std::string, std::uint64_t> used_;
  std::uint64_t total_ = 0;
};

}  // namespace gpumemd::server
