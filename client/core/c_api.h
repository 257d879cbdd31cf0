// What the files that implement gpumemd/core.h share.

#pragma once

#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/format/checkpoint.h"
#include "gpumemd/core.h"

// NOLINTBEGIN(readability-identifier-naming): these have C's names.
struct gpumemd_error {
  std::string reason;
  std::string message;
};

struct gpumemd_checkpoint {
  gpumemd::format::Checkpoint checkpoint;
  std::vector<gpumemd_tensor> tensors;
  std::vector<gpumemd_metadata_entry> metadata;
  gpumemd_checkpoint_contents contents;
};
// NOLINTEND(readability-identifier-naming)

namespace gpumemd::core {

// Runs `body`, and lets no exception reach C.
inline gpumemd_error* Guarded(const std::function<Status()>& body) {
  Status status;
  try {
    status = body();
  } catch (const std::exception& error) {
    status = MakeError(Reason::kSystemError, error.what());
  }
  return status.ok()
             ? nullptr
             : new gpumemd_error{std::string(ReasonName(status.reason())), status.message()};
}

}  // namespace gpumemd::core
