// A sharded checkpoint's index: {"weight_map": {TENSOR: FILE, ...}}.

#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/header.h"

namespace gpumemd::format {

// The names of the tensors to take from each file.
using ShardIndex = std::map<std::string, std::set<std::string>>;

StatusOr<ShardIndex> ReadShardIndex(const Source& source);

// The text of an index that finds all of `tensors` in one `file`.
std::string MakeShardIndex(const std::vector<std::string>& tensors, std::string_view file);

}  // namespace gpumemd::format
