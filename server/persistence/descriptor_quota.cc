#include "server/persistence/descriptor_quota.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {
namespace {

// A tenant may hold this many descriptors for each one that it leaves free.
constexpr std::uint64_t kHeldPerFree = 3;

template <typename Key>
std::uint64_t CountIn(const std::map<Key, std::uint64_t>& counts, const Key& key) {
  const auto found = counts.find(key);
  return found == counts.end() ? 0 : found->second;
}

}  // namespace

std::uint64_t DescriptorQuota::BundleCapacity() const {
  if (!capacity_) return UINT64_MAX;
  constexpr std::uint64_t kPerRecord = 2;
  constexpr std::uint64_t kSpare = 5 * kPerRecord;  // For a replacement and some logs.
  return (std::max(*capacity_, kSpare) - kSpare) * kHeldPerFree / (kHeldPerFree + 1) / kPerRecord;
}

absl::Status DescriptorQuota::Admit(const std::string& key,
                                    const std::optional<std::string>& tenant,
                                    std::uint64_t count) const {
  const std::uint64_t old_count = CountIn(by_key_, key);
  if (!capacity_ || count <= old_count) return absl::OkStatus();
  const std::uint64_t growth = count - old_count;
  const std::uint64_t largest = std::max(count, counts_.empty() ? 0 : *counts_.rbegin());
  const std::uint64_t held = CountIn(by_tenant_, tenant);
  const std::uint64_t left_to_others =
      tenant ? (held + growth + kHeldPerFree - 1) / kHeldPerFree : 0;
  if (total_ + growth + largest + left_to_others <= *capacity_) return absl::OkStatus();
  return Error(Reason::kLimitExceeded,
               "the keeper has no room for {} more descriptors: the tenant has {} of its {}; raise "
               "its limit on open files (ulimit -n)",
               growth, held, *capacity_);
}

void DescriptorQuota::Set(const std::string& key, const std::optional<std::string>& tenant,
                          std::uint64_t count) {
  const std::uint64_t old_count = CountIn(by_key_, key);
  total_ += count - old_count;
  by_tenant_[tenant] += count - old_count;
  if (old_count > 0) counts_.erase(counts_.find(old_count));
  if (count == 0) {
    by_key_.erase(key);
  } else {
    by_key_[key] = count;
    counts_.insert(count);
  }
}

}  // namespace gpumemd::server
