// A sharded checkpoint's index: {"weight_map": {TENSOR: FILE, ...}}.

#pragma once

#include <map>
#include <set>
#include <string>

#include "common/format/header.h"

namespace gpumemd::format {

// The names of the tensors to take from each file.
using ShardIndex = std::map<std::string, std::set<std::string>>;

StatusOr<ShardIndex> ReadShardIndex(const Source& source);

}  // namespace gpumemd::format
