// What goes where in the files that get writes.

#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "gpumemd/bundle.h"

namespace gpumemd::cli {

// A header, and then tensors in row-major order, with zeros wherever there is neither.
struct FilePlan {
  std::string header;
  std::vector<std::pair<std::uint64_t, Tensor>> tensors = {};  // By their offsets, in order.
  std::uint64_t size = 0;
};

// By their paths. Weights come first, so that no library takes a folder that was left unfinished.
using FolderPlan = std::vector<std::pair<std::string, FilePlan>>;

// `tensors` are some of the bundle's, and `format` is "safetensors", "gguf", "npy" or "raw".
absl::StatusOr<FilePlan> PlanFile(const Bundle& bundle, const Tensors& tensors,
                                  const std::string& format);

// The folder that the bundle was loaded from, with each component's shards in one file.
absl::StatusOr<FolderPlan> PlanFolder(const Bundle& bundle);

}  // namespace gpumemd::cli
