// The cores of the calls that bring a bundle to its device, keep it there, or evict it.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/engine/caller.h"

namespace gpumemd::server {

// OpenRequest documents these.
struct WakeParams {
  std::string name;
  // The caller's model roots, in case the bundle must be loaded again.
  std::vector<std::string> model_roots = {};
  bool resident_only = false;
  std::chrono::milliseconds wait = {};
  std::vector<std::string> holding = {};
};

// Wakes the name's current version. Loads it if it is a declared model, or has lost its bytes.
absl::StatusOr<Resident> MakeResident(Caller& caller, const WakeParams& params);

absl::Status LoadDeclared(Engine& engine, const DeclaredModel& model, bool wake,
                          Interrupt interrupt);

absl::StatusOr<BundleInfo> Lock(Caller& caller, const WakeParams& params);
// Locks or unlocks a name, without waking its bundle.
absl::StatusOr<BundleInfo> SetLocked(Engine& engine, const BundleTable::Key& key, bool locked,
                                     bool declared = false);

absl::StatusOr<BundleInfo> Demote(Caller& caller, const std::string& name, bool to_disk,
                                  std::optional<std::uint64_t> expected_version);
// Evicts bundles until the device has `size` bytes free, and returns its free bytes.
absl::StatusOr<std::uint64_t> MakeRoom(Caller& caller, std::string_view device, std::uint64_t size,
                                       bool partial);

// Removes a name. Returns whether the keeper has confirmed the removal.
absl::StatusOr<bool> Unpublish(Engine& engine, const BundleTable::Key& key,
                               std::optional<std::uint64_t> expected_version);

}  // namespace gpumemd::server
