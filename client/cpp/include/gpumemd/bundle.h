// Bundles: named sets of tensors that outlive the program that published them. Client has the
// methods that take these options.

#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "gpumemd/bundle_mapping.h"
#include "gpumemd/info.h"
#include "gpumemd/tensor.h"

namespace gpumemd {

using Tensors = std::map<std::string, Tensor, std::less<>>;

struct PublishOptions {
  Metadata metadata = {};
  // Fail with Reason::kVersionMismatch unless this is the name's current version. kAbsent means
  // that the name must not exist.
  std::optional<std::uint64_t> expected_version = {};
  // Publish a packed copy, and leave the originals writable.
  bool copy = false;
  // With `copy`: give the copy blocks of its own. Otherwise one client's small copies share blocks.
  bool dedicated = false;
  // Files to keep beside the tensors, such as a model's config, by their paths in the model's
  // folder. Each must be a contiguous, one-dimensional tensor of Dtype::kU8.
  Tensors files = {};
  // With kNow, Publish waits, without a deadline, until a daemon that has a state folder has
  // written the bundle there.
  Durability durability = Durability::kNow;
};

struct MoveOptions {
  // Fail with Reason::kVersionMismatch unless this is the current version.
  std::optional<std::uint64_t> expected_version = {};
  // Ends the wait with Reason::kCancelled. The move may still take place.
  std::stop_token stop = {};
};

struct DemoteOptions {
  // Demote to disk. Otherwise the bundle goes to host memory, or to disk if that has no room.
  bool to_disk = false;
  // Fail with Reason::kVersionMismatch unless this is the current version.
  std::optional<std::uint64_t> expected_version = {};
};

struct MakeRoomOptions {
  // Empty means the default device.
  std::string device = {};
  // If that much cannot be freed, evict all that can be evicted and succeed. Otherwise the call
  // fails with Reason::kOutOfMemory.
  bool partial = false;
};

struct UnpublishOptions {
  // Fail with Reason::kVersionMismatch unless this is the current version.
  std::optional<std::uint64_t> expected_version = {};
};

struct LoadOptions {
  // Empty means the default device.
  std::string device = {};
  // Added to the files' own metadata. Where a key is in both, this value wins.
  Metadata metadata = {};
  // Fail with Reason::kVersionMismatch unless this is the current version; may be kAbsent.
  std::optional<std::uint64_t> expected_version = {};
  // Make a new version even if the files have not changed since the current one was loaded.
  bool force = false;
  // Read the files in this process and send them, instead of having the daemon read them. This
  // always makes a new version, and buffers at most 8 MiB for each thread or connection.
  bool upload = false;
  Progress progress = {};
  // Ends the load with Reason::kCancelled. One that was about to finish may still be published.
  std::stop_token stop = {};
  // With a gpumemd:// URL: the daemon copies later versions too, until the name is removed or
  // replaced.
  bool follow = false;
};

struct LoadResult {
  BundleInfo bundle;
  // No new version was published, because the current one already has these files' bytes.
  bool reused = false;
};

struct UnpublishResult {
  // Whether a keeper has confirmed that it dropped the bundle. One that is away is told later.
  bool keeper_updated = false;
};

struct WaitOptions {
  // Ends the wait with Reason::kTimeout. None means never, and zero asks just once. It also bounds
  // the wait for a daemon that is restarting.
  std::optional<std::chrono::milliseconds> timeout = {};
  // Ends the wait with Reason::kCancelled.
  std::stop_token stop = {};
};

// One version of a published name. It is read-only, and does not change when the name is replaced
// or unpublished. Its memory stays resident while it or any of its tensors lives. Thread-safe, and
// cheap to copy.
class Bundle {
 public:
  // Moving copies, so a moved-from object stays valid.
  Bundle(const Bundle&) = default;
  Bundle& operator=(const Bundle&) = default;

  // The bundle's description at the time when it was opened.
  const BundleInfo& info() const;
  const Metadata& metadata() const;
  const Tensors& tensors() const;
  // The bytes of the model's config, tokenizer and the like, by their paths in its folder.
  const Tensors& files() const;
  // Fails with Reason::kInvalidArgument if there is no such tensor.
  absl::StatusOr<Tensor> Find(std::string_view name) const;

  // Maps all tensors, read-only. Fails with Reason::kNotLocal unless the client uses the daemon's
  // Unix socket.
  absl::StatusOr<BundleMapping> Map() const;

 private:
  friend struct internal::PrivateAccess;
  struct Contents;
  explicit Bundle(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<const Contents> contents_;
};

// The outcome of Client::Claim: either the name exists, or this client is granted the claim to
// build it while others wait. A granted claim ends when the name is published, at Release, with its
// last copy, or with the lease. If the name is then still absent, the next waiting client is
// granted one. A claim keeps nobody from publishing. Thread-safe.
class Claim {
 public:
  // Moving copies, so a moved-from object stays valid.
  Claim(const Claim&) = default;
  Claim& operator=(const Claim&) = default;

  // Whether this client should build the bundle.
  bool granted() const { return !bundle_; }
  // The version that the name had, unless the claim was granted.
  const std::optional<BundleInfo>& bundle() const { return bundle_; }

  // Ends a granted claim now, for all copies. Otherwise it does nothing.
  absl::Status Release() const;

 private:
  friend struct internal::PrivateAccess;
  explicit Claim(std::shared_ptr<internal::Reference> reference)
      : reference_(std::move(reference)) {}
  explicit Claim(BundleInfo bundle) : bundle_(std::move(bundle)) {}

  // Exactly one of these is set.
  std::shared_ptr<internal::Reference> reference_;
  std::optional<BundleInfo> bundle_;
};

}  // namespace gpumemd
