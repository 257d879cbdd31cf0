#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/status/status.h"

namespace gpumemd::server {

// Counts the descriptors of a keeper's records, and decides what may be added. The daemon must know
// this beforehand, as it acknowledges changes that a silent keeper has not yet seen. Not
// thread-safe.
//
// Room stays to replace any record, for which the keeper holds both for a moment. Of the rest, a
// tenant may have three quarters of what the others leave, so that there is some for them, and for
// the logs of mappings.
class DescriptorQuota {
 public:
  // Without a `capacity`, nothing is refused.
  explicit DescriptorQuota(std::optional<std::uint64_t> capacity = {}) : capacity_(capacity) {}

  // How many bundles of one block a lone tenant can have.
  std::uint64_t BundleCapacity() const;

  // Whether the record of `key` may come to have `count`. A log of mappings has no `tenant`.
  absl::Status Admit(const std::string& key, const std::optional<std::string>& tenant,
                     std::uint64_t count) const;
  // Zero removes the record.
  void Set(const std::string& key, const std::optional<std::string>& tenant, std::uint64_t count);

 private:
  std::optional<std::uint64_t> capacity_;
  std::uint64_t total_ = 0;
  std::map<std::string, std::uint64_t> by_key_;
  std::map<std::optional<std::string>, std::uint64_t> by_tenant_;
  std::multiset<std::uint64_t> counts_;
};

}  // namespace gpumemd::server
