#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "gpumemd/info.h"
#include "gpumemd/tensor_layout.h"
#include "server/memory/storage.h"

namespace gpumemd::server {

// What a bundle says about itself. It keeps no memory alive.
struct Manifest {
  struct Tensor {
    std::string name;
    std::size_t buffer;  // An index into the bundle's buffers.
    TensorLayout layout;
  };

  BundleInfo info;
  Metadata metadata;
  std::vector<Tensor> tensors;
};

// One version of a name. Immutable.
struct Bundle {
  std::shared_ptr<const Manifest> manifest;
  std::vector<View> buffers;  // Read-only, and of sealed storage.
};

absl::Status ValidateBundleName(std::string_view name);

// Each tenant's published names. Thread-safe. An expected version may be kAbsent.
class BundleTable {
 public:
  struct Page {
    std::vector<BundleInfo> bundles;
    bool more = false;
  };

  // Completes the manifest's info, of which only the name need be set, and makes it current.
  absl::StatusOr<BundleInfo> Put(const std::string& tenant, Manifest manifest,
                                 std::vector<View> buffers, std::optional<std::uint64_t> expected);
  // Whether Put would be refused now.
  absl::Status Expect(const std::string& tenant, const std::string& name,
                      std::optional<std::uint64_t> expected) const;
  absl::StatusOr<std::shared_ptr<const Bundle>> Get(const std::string& tenant,
                                                    const std::string& name) const;
  absl::Status Remove(const std::string& tenant, const std::string& name,
                      std::optional<std::uint64_t> expected);
  // Up to `limit` names that start with `prefix` and sort after `after`.
  Page List(const std::string& tenant, const std::string& prefix, const std::string& after,
            std::size_t limit) const;
  std::size_t size() const;

 private:
  using Key = std::pair<std::string, std::string>;  // Tenant and name.

  absl::Status ExpectLocked(const Key& key, std::optional<std::uint64_t> expected) const;

  mutable std::mutex mutex_;  // Guards what follows.
  std::map<Key, std::shared_ptr<const Bundle>> bundles_;
  std::uint64_t last_version_ = 0;
};

}  // namespace gpumemd::server
