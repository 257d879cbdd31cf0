#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/transfer/caller.h"

namespace gpumemd::server {

// LoadRequest documents these.
struct LoadOrder {
  std::string name;
  std::string path;
  std::vector<std::string> model_roots;
  std::string device = {};
  std::optional<std::uint64_t> expected_version = {};
  Metadata metadata = {};
  bool force = false;
};

struct Loaded {
  BundleInfo bundle;
  std::uint64_t total_bytes = 0;
  bool reused = false;
};

// Called on the caller's thread about ten times a second. An error stops the load.
using LoadProgress = absl::FunctionRef<absl::Status(std::uint64_t done, std::uint64_t total)>;

// The core of the Load RPC.
absl::StatusOr<Loaded> Load(Caller& caller, const LoadOrder& order, LoadProgress progress);

}  // namespace gpumemd::server
