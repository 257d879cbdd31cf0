#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "gpumemd/info.h"
#include "gpumemd/tensor_layout.h"
#include "server/leases/holder.h"

namespace gpumemd::server {

// What a bundle says about its contents. It keeps no memory alive.
struct Manifest {
  struct Tensor {
    std::string name;
    std::size_t buffer;  // An index into the bundle's buffers.
    TensorLayout layout;
    // A side file is held as a tensor of bytes, whose name is its path.
    bool is_file = false;
    bool operator==(const Tensor&) const = default;
  };

  // Without the files.
  std::uint64_t CountTensors() const;

  Metadata metadata;
  std::vector<Tensor> tensors;
  // Set by the table when the version is replaced, as calls may hold on to the manifest.
  mutable Charge outdated = {};
};

// One version of a name, in one place. Immutable once it is in the table.
struct Bundle {
  // Sets the buffers, which are of sealed storage, and all that follows from them. Their first
  // place is their home.
  void SetBuffers(const std::vector<View>& views);
  // Counts those of `candidates` that hold some of it, and describes the first `listed`.
  BundleDescription Describe(const std::vector<std::shared_ptr<const Holder>>& candidates,
                             std::size_t listed) const;

  // With `kept` as it is now.
  BundleInfo CurrentInfo() const;
  // About what it takes of the heap, and of the keeper's record.
  std::uint64_t BookkeepingBytes() const;

  BundleInfo info;
  std::shared_ptr<const Manifest> manifest;
  // Of the files that it was loaded from, if it was.
  std::string fingerprint = {};

  std::vector<View> buffers = {};                      // Read-only.
  std::vector<std::shared_ptr<BlockPool>> homes = {};  // One for each buffer.
  StorageSet storages = {};
  // The one thing that changes: it follows the keeper's comings and goings.
  std::shared_ptr<std::atomic<bool>> kept = std::make_shared<std::atomic<bool>>();
};

absl::Status ValidateBundleName(std::string_view name);
// Checks its size and its files' paths, and that no two tensors or files have one name.
absl::Status ValidateManifest(const Manifest& manifest, const Limits& limits);
// The parts of that which can be checked while a manifest arrives.
absl::Status ValidateManifestSize(std::uint64_t tensors, std::uint64_t bytes, const Limits& limits);

}  // namespace gpumemd::server
