#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/engine/caller.h"

namespace gpumemd::server {

// A bundle as a client asks for it.
struct Publication {
  struct Tensor {
    std::string name;
    std::string handle;
    TensorLayout layout;
    bool is_file = false;
  };

  std::string name;
  Metadata metadata;
  std::optional<std::uint64_t> expected_version;
  bool copy = false;
  bool dedicated = false;
  Durability durability = Durability::kNow;
  std::vector<Tensor> tensors;
  Charge charge = {};  // For all of the above.
};

// The core of the Publish RPC. After a failure no storage is sealed that was not before.
absl::StatusOr<BundleInfo> Publish(Caller& caller, Publication publication);

}  // namespace gpumemd::server
