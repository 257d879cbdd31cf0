#include "server/operations/plans.h"

#include <algorithm>
#include <map>

#include "common/status.h"
#include "server/plan/copy_plan.h"

namespace gpumemd::server {
namespace {

using Timelines = std::vector<std::shared_ptr<Timeline>>;

absl::StatusOr<std::vector<ShardView>> FindShards(Caller& caller, const Layout& layout,
                                                  const std::vector<ShardHandle>& handles) {
  if (handles.size() != layout.devices().size()) {
    return Error(Reason::kInvalidArgument, "expected {} shard(s) of the {}, found {}",
                 layout.devices().size(), layout.name(), handles.size());
  }
  std::vector<ShardView> shards;
  for (const auto& [handle, offset] : handles) {
    absl::StatusOr<View> view = caller.Find<View>(handle);
    if (!view.ok()) {
      return Annotate(view.status(),
                      fmt::format("the {}'s shard {}", layout.name(), shards.size()));
    }
    shards.push_back({*std::move(view), offset});
  }
  return shards;
}

// The distinct timelines, the first device's first.
absl::StatusOr<Timelines> FindTimelines(Caller& caller, const std::vector<Device*>& devices,
                                        const std::vector<std::string_view>& streams) {
  if (streams.empty()) return Timelines{caller.lease().default_timeline()};
  if (streams.size() != devices.size()) {
    return Error(Reason::kInvalidArgument,
                 "expected no streams or {}, one on each of the plan's devices, found {}",
                 devices.size(), streams.size());
  }
  Timelines timelines;
  for (std::size_t i = 0; i < streams.size(); ++i) {
    ASSIGN_OR_RETURN(const UserStream stream, caller.FindStream(streams[i]));
    if (stream.device != nullptr && stream.device != devices[i]) {
      return Error(Reason::kInvalidArgument, "expected stream {} on {}, found it on {}", i,
                   devices[i]->info().id, stream.device->info().id);
    }
    if (std::ranges::count(timelines, stream.timeline) == 0) timelines.push_back(stream.timeline);
  }
  return timelines;
}

// The span that is written of each storage, in the one order in which all callers lock them.
using WrittenRanges = std::map<Storage*, ByteRange>;

// The shards' bounds must have been checked.
WrittenRanges RangesOf(const Layout& layout, const std::vector<ShardView>& shards) {
  WrittenRanges ranges;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const auto& [view, offset] = shards[i];
    ByteRange& range =
        ranges.try_emplace(view.storage().get(), ByteRange{UINT64_MAX, 0}).first->second;
    if (const auto bounds = layout.BoundsOf(i)) {
      range.begin = std::min(range.begin, view.offset() + offset + bounds->begin);
      range.end = std::max(range.end, view.offset() + offset + bounds->end);
    }
  }
  return ranges;
}

// Queues one write to all of the storages, unless any is sealed.
absl::StatusOr<Fence> SubmitWrite(WrittenRanges::const_iterator next,
                                  WrittenRanges::const_iterator end,
                                  absl::FunctionRef<absl::StatusOr<Fence>()> submit) {
  if (next == end) return submit();
  return next->first->SubmitWrite(next->second,
                                  [&] { return SubmitWrite(std::next(next), end, submit); });
}

}  // namespace

absl::StatusOr<CreatedPlan> CreateCopyPlan(Caller& caller, const CopySpec& spec) {
  Engine& engine = caller.engine();
  ASSIGN_OR_RETURN(Schedule schedule,
                   Schedule::Create(spec, engine.pools(), engine.limits().plan_shards));
  Charge charge(caller.lease().budget());
  RETURN_IF_ERROR(charge.Add(schedule.BookkeepingBytes()));
  const auto plan = std::make_shared<const CopyPlan>(std::move(schedule), std::move(charge),
                                                     caller.engine().staging());
  ASSIGN_OR_RETURN(std::string id, caller.Add(plan));
  return CreatedPlan{std::move(id), plan->Describe()};
}

absl::Status RunCopyPlan(Caller& caller, const PlanRun& run) {
  ASSIGN_OR_RETURN(const Plan plan, caller.Find<Plan>(run.plan));
  const Schedule& schedule = plan->schedule();
  ASSIGN_OR_RETURN(const auto to, FindShards(caller, schedule.destination(), run.destination));
  ASSIGN_OR_RETURN(const auto from, FindShards(caller, schedule.source(), run.source));
  for (const ShardView& shard : to) {
    RETURN_IF_ERROR(shard.view.WritableSlice(0, std::nullopt, "a plan's destination"));
  }
  ASSIGN_OR_RETURN(const auto timelines, FindTimelines(caller, schedule.devices(), run.streams));
  const auto allocate = [&caller](std::uint64_t size, Device* device) {
    const bool pinned = device == nullptr;
    return caller.NewStorage(size, pinned ? "cpu" : device->info().id,
                             {.pinned = pinned, .staging = true});
  };
  ASSIGN_OR_RETURN(Operation operation, plan->Prepare(to, from, allocate));

  // The first timeline takes the work; the others meet it before and after.
  const auto others = std::span(timelines).subspan(1);
  for (const auto& timeline : others) {
    ASSIGN_OR_RETURN(operation.needs.emplace_back(), timeline->Mark());
  }
  const auto submit = [&] {
    return timelines.front()->Submit(*schedule.devices().front(), std::move(operation));
  };
  const WrittenRanges ranges = RangesOf(schedule.destination(), to);
  ASSIGN_OR_RETURN(const Fence write, SubmitWrite(ranges.begin(), ranges.end(), submit));
  for (const auto& timeline : others) RETURN_IF_ERROR(timeline->Mark(write));
  caller.Count(Transfer::kPlan, schedule.destination().bytes() * schedule.destination().replicas());

  if (!run.wait) return absl::OkStatus();
  RETURN_IF_ERROR(Await(write, caller.interrupt()));
  return timelines.front()->failure();
}

}  // namespace gpumemd::server
