// The cores of the calls that open a name or wait for one.

#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "server/operations/residency.h"

namespace gpumemd::server {

struct OpenedBundle {
  BundleInfo info;
  std::shared_ptr<const Manifest> manifest;
  std::vector<BufferInfo> buffers;
  std::shared_ptr<Charge> charge = nullptr;  // For `buffers`.
};

// A claim's id, or the bundle that makes one needless, or neither.
using Claimed = std::variant<std::monostate, std::string, BundleInfo>;

// Of the name's current version, which it does not wake.
struct BundleDigest {
  std::uint64_t version;
  std::string digest;
};
absl::StatusOr<BundleDigest> GetDigest(Caller& caller, const std::string& name);

absl::StatusOr<OpenedBundle> Open(Caller& caller, const WakeParams& params);
absl::StatusOr<Claimed> TakeClaim(Caller& caller, const std::string& name,
                                  BundleTable::Deadline deadline);
absl::StatusOr<std::optional<BundleInfo>> WaitForVersion(Caller& caller, const std::string& name,
                                                         std::uint64_t after,
                                                         BundleTable::Deadline deadline);

}  // namespace gpumemd::server
