#include "server/store/bundle_table.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

absl::Status UnknownBundle(const std::string& name) {
  return Error(Reason::kUnknownBundle, "nothing is published as {}", Quote(name));
}

std::string DescribeVersion(std::uint64_t version) {
  return version == kAbsent ? "no version" : fmt::format("version {}", version);
}

}  // namespace

absl::Status ValidateBundleName(std::string_view name) {
  constexpr std::size_t kMaxBytes = 1024;
  if (name.empty() || name.size() > kMaxBytes || std::ranges::any_of(name, absl::ascii_iscntrl)) {
    return Error(Reason::kInvalidArgument,
                 "the name {} must have 1 to {} bytes and no control characters", Quote(name),
                 kMaxBytes);
  }
  return absl::OkStatus();
}

absl::StatusOr<BundleInfo> BundleTable::Put(const std::string& tenant, Manifest manifest,
                                            std::vector<View> buffers,
                                            std::optional<std::uint64_t> expected) {
  BundleInfo& info = manifest.info;
  info.tensor_count = manifest.tensors.size();
  absl::flat_hash_set<const Storage*> counted;
  for (View& buffer : buffers) {
    buffer = buffer.ReadOnly();
    if (counted.insert(buffer.storage().get()).second) {
      info.resident_bytes[buffer.device().info().id] += buffer.storage()->size();
    }
  }

  const Key key(tenant, info.name);
  std::shared_ptr<const Bundle> bundle;  // Ends up as the old version, dropped after the lock.
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(ExpectLocked(key, expected));
  // Counting from the clock keeps versions from repeating after a restart.
  info.published = std::chrono::system_clock::now();
  const std::uint64_t microseconds =
      std::chrono::floor<std::chrono::microseconds>(info.published).time_since_epoch().count();
  info.version = last_version_ = std::max(last_version_ + 1, microseconds);
  BundleInfo result = info;
  bundle = std::make_shared<Bundle>(
      Bundle{std::make_shared<Manifest>(std::move(manifest)), std::move(buffers)});
  std::swap(bundles_[key], bundle);
  return result;
}

absl::Status BundleTable::Expect(const std::string& tenant, const std::string& name,
                                 std::optional<std::uint64_t> expected) const {
  const std::lock_guard lock(mutex_);
  return ExpectLocked({tenant, name}, expected);
}

absl::Status BundleTable::ExpectLocked(const Key& key,
                                       std::optional<std::uint64_t> expected) const {
  const auto found = bundles_.find(key);
  const std::uint64_t version =
      found == bundles_.end() ? kAbsent : found->second->manifest->info.version;
  if (!expected || version == *expected) return absl::OkStatus();
  return Error(Reason::kVersionMismatch, "expected {} of {}, found {}", DescribeVersion(*expected),
               Quote(key.second), DescribeVersion(version));
}

absl::StatusOr<std::shared_ptr<const Bundle>> BundleTable::Get(const std::string& tenant,
                                                               const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto found = bundles_.find({tenant, name});
  if (found == bundles_.end()) return UnknownBundle(name);
  return found->second;
}

absl::Status BundleTable::Remove(const std::string& tenant, const std::string& name,
                                 std::optional<std::uint64_t> expected) {
  const Key key(tenant, name);
  decltype(bundles_)::node_type removed;  // After the lock.
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(ExpectLocked(key, expected));
  removed = bundles_.extract(key);
  return removed ? absl::OkStatus() : UnknownBundle(name);
}

BundleTable::Page BundleTable::List(const std::string& tenant, const std::string& prefix,
                                    const std::string& after, std::size_t limit) const {
  Page page;
  const std::lock_guard lock(mutex_);
  for (auto it = after < prefix ? bundles_.lower_bound({tenant, prefix})
                                : bundles_.upper_bound({tenant, after});
       it != bundles_.end() && it->first.first == tenant && it->first.second.starts_with(prefix);
       ++it) {
    page.more = page.bundles.size() == limit;
    if (page.more) break;
    page.bundles.push_back(it->second->manifest->info);
  }
  return page;
}

std::size_t BundleTable::size() const {
  const std::lock_guard lock(mutex_);
  return bundles_.size();
}

}  // namespace gpumemd::server
