// Named tensors that outlive the program that made them.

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
  // Fail with Reason::kVersionMismatch unless this is the current version; may be kAbsent.
  std::optional<std::uint64_t> expected_version = {};
  // Publish a packed copy, and leave the originals writable.
  bool copy = false;
  // With `copy`: as in AllocateOptions. Otherwise one client's small copies share blocks.
  bool dedicated = false;
  // To keep beside the tensors, by their paths in the model's folder. Each is a row of kU8.
  Tensors files = {};
  // With kNow, a daemon that has a state folder takes as long as its disk does, without a deadline.
  Durability durability = Durability::kNow;
};

struct MoveOptions {
  // As in PublishOptions.
  std::optional<std::uint64_t> expected_version = {};
  // Ends the wait with Reason::kCancelled. The move may still take place.
  std::stop_token stop = {};
};

struct DemoteOptions {
  // Leave host memory too.
  bool to_disk = false;
  // As in PublishOptions.
  std::optional<std::uint64_t> expected_version = {};
};

struct MakeRoomOptions {
  std::string device = {};
  // If the room cannot be had, evict all that can be, and succeed.
  bool partial = false;
};

struct UnpublishOptions {
  // As in PublishOptions.
  std::optional<std::uint64_t> expected_version = {};
};

struct LoadOptions {
  // Empty means the default device.
  std::string device = {};
  // Added to what the files have, and preferred to it.
  Metadata metadata = {};
  // As in PublishOptions.
  std::optional<std::uint64_t> expected_version = {};
  // Make a new version even if the current one has the bytes of these very files.
  bool force = false;
  // The files are this process's, not the daemon's: read them here, every time, and send them.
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
  // Nothing was published, as the current version is what was asked for.
  bool reused = false;
};

struct UnpublishResult {
  // A keeper has confirmed that it let go of the name. One that is away learns of it later.
  bool keeper_updated = false;
};

struct WaitOptions {
  // Ends the wait with Reason::kTimeout. None means never, and zero asks just once. A daemon that
  // is away is waited for just as long.
  std::optional<std::chrono::milliseconds> timeout = {};
  // Ends it with Reason::kCancelled.
  std::stop_token stop = {};
};

// One version of a published name, read-only. It stays as it is, whatever happens to the name.
// Thread-safe, and cheap to copy.
class Bundle {
 public:
  // A move copies, so that no Bundle is ever empty.
  Bundle(const Bundle&) = default;
  Bundle& operator=(const Bundle&) = default;

  // As it was when opened.
  const BundleInfo& info() const;
  const Metadata& metadata() const;
  const Tensors& tensors() const;
  // The bytes of the model's config, tokenizer and the like, by their paths in its folder.
  const Tensors& files() const;
  absl::StatusOr<Tensor> Find(std::string_view name) const;

  // Maps all tensors, and each block only once. Needs the daemon's Unix socket.
  absl::StatusOr<BundleMapping> Map() const;

 private:
  friend struct internal::PrivateAccess;
  struct Contents;
  explicit Bundle(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<const Contents> contents_;
};

// The outcome of Client::Claim: the name exists, or it is this client's turn to build it while the
// others wait. Thread-safe. The turn ends when the name is published, with the last copy, or with
// the client. If the name is then still absent, the next client's begins.
class Claim {
 public:
  // A move copies, so that no Claim is ever empty.
  Claim(const Claim&) = default;
  Claim& operator=(const Claim&) = default;

  // Whether this client was given the turn.
  bool granted() const { return !bundle_; }
  // Otherwise, the version that the name had.
  const std::optional<BundleInfo>& bundle() const { return bundle_; }

  // Ends the turn now, for all copies. Harmless if there is none.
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
