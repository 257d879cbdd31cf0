// The cores of CreateCopyPlan and RunCopyPlan, which service.proto documents.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "gpumemd/copy_layout.h"
#include "server/engine/caller.h"

namespace gpumemd::server {

struct CreatedPlan {
  std::string id;
  CopyPlanInfo info;
};

struct ShardHandle {
  std::string_view handle;
  std::uint64_t offset = 0;
};

struct PlanRun {
  std::string_view plan;
  std::vector<ShardHandle> destination;
  std::vector<ShardHandle> source;
  std::vector<std::string_view> streams;
  bool wait = false;
};

absl::StatusOr<CreatedPlan> CreateCopyPlan(Caller& caller, const CopySpec& spec);

absl::Status RunCopyPlan(Caller& caller, const PlanRun& run);

}  // namespace gpumemd::server
