#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "gpumemd/info.h"

namespace gpumemd::server {

// Whom a block is charged to.
struct Account {
  std::string tenant;
  // A tenant's read-only credentials together may reserve only a part of what it may.
  bool read_only = false;
};

// What each tenant has of one pool, and what it may have. Not thread-safe.
class PoolAccounts {
 public:
  // The most that each tenant may reserve. One that is not named has only the pool's limit.
  using Quotas = std::map<std::string, std::uint64_t>;

  // `device` is for messages.
  PoolAccounts(std::string device, bool pinned, std::uint64_t limit)
      : device_(std::move(device)), pinned_(pinned), limit_(limit) {}

  void SetQuotas(Quotas quotas) { quotas_ = std::move(quotas); }
  // The lesser of the limit and the tenant's quota.
  std::uint64_t QuotaOf(const std::string& tenant) const;
  // What the tenant's quota still allows. UINT64_MAX if only the pool's limit binds it.
  std::uint64_t QuotaLeftOf(const std::string& tenant) const;

  // Fails if a block of `block_size`, for `requested` bytes, would take the account past its
  // share. The pool's own limit is not looked at.
  absl::Status Admit(const Account& account, std::uint64_t block_size, std::uint64_t requested);
  void Reserve(const Account& account, std::int64_t delta);

  MemoryUsage& UsageOf(const std::string& tenant) { return tenants_[tenant]; }
  const std::map<std::string, MemoryUsage>& tenants() const { return tenants_; }
  std::uint64_t reserved() const { return reserved_bytes_; }
  std::uint64_t unreserved() const { return limit_ - std::min(reserved_bytes_, limit_); }

 private:
  absl::Status AdmitReader(const std::string& tenant, std::uint64_t block_size);

  const std::string device_;
  const bool pinned_;
  const std::uint64_t limit_;
  Quotas quotas_;
  std::map<std::string, MemoryUsage> tenants_;
  std::map<std::string, std::uint64_t> readers_bytes_;  // By tenant.
  std::uint64_t reserved_bytes_ = 0;
};

}  // namespace gpumemd::server
