#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "gpumemd/info.h"
#include "gpumemd/tensor_layout.h"
#include "server/catalogue/activity.h"
#include "server/catalogue/content.h"
#include "server/catalogue/copies.h"
#include "server/leases/holder.h"

namespace gpumemd::server {

// Stands for the query of the URL that a bundle was loaded from, which may be a secret.
inline constexpr std::string_view kHiddenQuery = "?...";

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

// One version of a name, with the memory and the copies that it has at one time. Immutable once it
// is in the table.
struct Bundle {
  // Sets the buffers, which are of sealed storage, and all that follows from them. Their first
  // place is their home.
  void SetBuffers(const std::vector<View>& views);
  // Sets the footprint of a bundle that is not resident. `homes` must have been set.
  void SetFootprint(Footprint shape);
  // Lets go of the buffers.
  void DropBuffers();
  // For each buffer, whether Move takes it along: all do but those that have only files.
  std::vector<bool> MovableBuffers(std::size_t count) const;

  // The id of the device that its tensors are on when it is resident; empty if there are several.
  std::string OnlyDevice() const;

  Metadata AddedMetadata() const;
  // Whether it has a source, and knows all of that source's URL.
  bool can_be_loaded_again() const {
    return !info.source_path.empty() && !info.source_path.ends_with(kHiddenQuery);
  }

  // A bundle that has no buffers at all is always resident.
  bool resident() const { return buffers.size() == footprint->buffers.size(); }
  Tier tier() const;
  // Whether a client has a handle to some of it, or a mapping.
  bool in_use() const;
  // When it was last published, opened or let go of.
  Activity::Clock::time_point last_use() const;

  // Counts those of `candidates` that hold some of it, and describes the first `listed`.
  BundleDescription Describe(const std::vector<std::shared_ptr<const Holder>>& candidates,
                             std::size_t listed) const;
  // `info`, with the tier, the counters and the other fields that change brought up to date.
  BundleInfo CurrentInfo() const;
  // About what it takes of the heap, and of the keeper's record.
  std::uint64_t BookkeepingBytes() const;

  BundleInfo info;
  std::shared_ptr<const Manifest> manifest;
  // The fingerprint of the files or the other daemon's bundle that it was loaded from, if any.
  std::string fingerprint = {};
  // The keys of its metadata that the load added to the source's.
  std::vector<std::string> added_keys = {};
  // Its publisher wants it on disk only if it has to leave memory.
  bool transient = false;
  // Its lock comes from the configuration file, and so is not recorded.
  bool lock_is_declared = false;

  std::shared_ptr<const Footprint> footprint = std::make_shared<Footprint>();
  std::vector<std::shared_ptr<BlockPool>> homes = {};  // One for each buffer.
  // These three are empty while it is demoted. A weak pointer to `residence` expires when no copy
  // of this structure holds the buffers any more.
  std::shared_ptr<void> residence = nullptr;
  std::vector<View> buffers = {};  // Read-only.
  StorageSet storages = {};
  // Either may be null. They stay when it wakes, so that its next demotion copies nothing.
  std::shared_ptr<const HostCopy> host = nullptr;
  std::shared_ptr<const DiskCopy> disk = nullptr;

  // What these three point to changes. `kept` says whether the keeper's record is up to date.
  std::shared_ptr<std::atomic<bool>> kept = std::make_shared<std::atomic<bool>>();
  std::shared_ptr<Activity> activity = std::make_shared<Activity>();
  std::shared_ptr<Content> content = std::make_shared<Content>();
};

// Ends a bundle's fingerprint if no change to its source can leave that as it is. Without it, only
// the source's bytes tell whether they have changed.
inline constexpr std::string_view kReliableMark = "!";

absl::Status ValidateBundleName(std::string_view name);
// Checks its size and its files' paths, and that no two tensors or files have one name.
absl::Status ValidateManifest(const Manifest& manifest, const Limits& limits);
// The checks of ValidateManifest that can be made while a manifest is still arriving.
absl::Status ValidateManifestSize(std::uint64_t tensors, std::uint64_t bytes, const Limits& limits);

}  // namespace gpumemd::server
