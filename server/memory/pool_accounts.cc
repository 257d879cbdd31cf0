#include "server/memory/pool_accounts.h"

#include "common/status.h"
#include "server/device/device.h"

namespace gpumemd::server {

absl::Status PoolAccounts::Admit(const Account& account, std::uint64_t block_size,
                                 std::uint64_t requested) {
  const std::string& tenant = account.tenant;
  if (account.read_only) RETURN_IF_ERROR(AdmitReader(tenant, block_size));
  const std::uint64_t quota = QuotaOf(tenant);
  if (block_size <= QuotaLeftOf(tenant)) return absl::OkStatus();
  const std::uint64_t free = QuotaLeftOf(tenant) / kBlockBytes * kBlockBytes;
  return Error(Reason::kOutOfMemory,
               "tenant {} is out of its quota of {}memory on {}: requested {} bytes ({}), free {} "
               "({}), limit {} ({})",
               Quote(tenant), pinned_ ? "pinned " : "", device_, requested, FormatSize(requested),
               free, FormatSize(free), quota, FormatSize(quota));
}

std::uint64_t PoolAccounts::QuotaOf(const std::string& tenant) const {
  const auto found = quotas_.find(tenant);
  return found == quotas_.end() ? limit_ : std::min(found->second, limit_);
}

std::uint64_t PoolAccounts::QuotaLeftOf(const std::string& tenant) const {
  const std::uint64_t quota = QuotaOf(tenant);
  if (quota == limit_) return UINT64_MAX;
  const auto found = tenants_.find(tenant);
  return found == tenants_.end() ? quota : quota - std::min(quota, found->second.reserved_bytes);
}

absl::Status PoolAccounts::AdmitReader(const std::string& tenant, std::uint64_t block_size) {
  const std::uint64_t most = std::clamp(QuotaOf(tenant) / 2, kBlockBytes, 1 * kGiB);
  const std::uint64_t taken = readers_bytes_[tenant];
  if (taken + block_size <= most) return absl::OkStatus();
  return Error(Reason::kOutOfMemory,
               "read-only credentials cannot take the tenant's staging on {} beyond {}: they have "
               "{}, and {} were requested",
               device_, FormatSize(most), FormatSize(taken), FormatSize(block_size));
}

void PoolAccounts::Reserve(const Account& account, std::int64_t delta) {
  reserved_bytes_ += delta;
  MemoryUsage& usage = tenants_[account.tenant];
  usage.reserved_bytes += delta;
  if (pinned_) usage.pinned_bytes += delta;
  if (account.read_only) readers_bytes_[account.tenant] += delta;
}

}  // namespace gpumemd::server
