#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/engine/caller.h"

namespace gpumemd::server {

// LoadRequest documents these.
struct LoadParams {
  std::string name;
  std::string path;
  std::vector<std::string> model_roots;
  std::string device = {};
  std::optional<std::uint64_t> expected_version = {};
  Metadata metadata = {};
  bool force = false;
  // kContinue is for a follower's own loads, which fail with kAbandoned if the name no longer
  // follows.
  enum class Follow : std::uint8_t { kNo, kBegin, kContinue } follow = Follow::kNo;
  // What to do if the current version is of these files, and is demoted.
  enum class IfDemoted : std::uint8_t { kWake, kLeave, kReadAgain } if_demoted = IfDemoted::kWake;
};

struct Loaded {
  BundleInfo bundle;
  std::uint64_t total_bytes = 0;
  bool reused = false;
};

// LoadResponse documents these.
struct LoadProgress {
  std::uint64_t done_bytes = 0;
  std::uint64_t total_bytes = 0;
  bool waiting = false;
};

// Called on the caller's thread about ten times a second. An error stops the load.
using LoadObserver = absl::FunctionRef<absl::Status(const LoadProgress&)>;

// The core of the Load RPC.
absl::StatusOr<Loaded> Load(Caller& caller, const LoadParams& params, LoadObserver observer);

// A load that no client's lease makes, and that nobody watches.
absl::Status LoadAsDaemon(Engine& engine, const std::string& tenant, const LoadParams& params,
                          Interrupt interrupt);

}  // namespace gpumemd::server
