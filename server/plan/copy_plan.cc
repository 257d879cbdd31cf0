#include "server/plan/copy_plan.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "common/status.h"
#include "server/plan/mover.h"

namespace gpumemd::server {
namespace {

constexpr std::int64_t kMaxSimplePieces = 8;

bool IsSimple(const Schedule& schedule) {
  const std::vector<Device*>& writers = schedule.destination().devices();
  const auto replicas = static_cast<std::int64_t>(schedule.destination().replicas());
  return schedule.pieces() && schedule.pieces()->count() * replicas <= kMaxSimplePieces &&
         schedule.part_bytes() == 0 &&
         std::ranges::count(writers, writers.front()) == std::ssize(writers);
}

// Lets the peers that read from `holder` reach an allocation of it.
absl::Status OpenToPeers(const Schedule& schedule, const Device& holder, Allocation& allocation) {
  for (const auto& [reader, peer] : schedule.peer_reads()) {
    if (peer == &holder && !reader->Reach(allocation.block())) {
      return Error(Reason::kDeviceError, "{} was refused access to memory on its peer {}",
                   reader->info().id, holder.info().id);
    }
  }
  return absl::OkStatus();
}

}  // namespace

struct CopyPlan::Workspace {
  // Not just their allocations, which would count as about to be freed, and be waited for by
  // whoever runs out of memory: later runs may keep the workspace for ever.
  std::vector<std::shared_ptr<Storage>> storages;
  Mover::Buffers buffers;
  DeviceAddress relay{};
  std::mutex in_use;
};

// What queued work needs, and keeps alive.
class CopyPlan::Run {
 public:
  Run(std::shared_ptr<const CopyPlan> plan, std::shared_ptr<Workspace> workspace,
      std::span<const ShardView> to, std::span<const ShardView> from)
      : plan_(std::move(plan)),
        workspace_(std::move(workspace)),
        to_(Hold(to)),
        from_(Hold(from)) {}

  // Every use of its memory must come after these.
  auto Zeroings() const {
    decltype(Operation::needs) fences;
    for (const auto& allocation : allocations_) fences.push_back(allocation->zeroed());
    for (const auto& storage : workspace_->storages) fences.push_back(storage->zeroed());
    return fences;
  }

  absl::Status Issue(Stream& stream) const {
    if (plan_->is_simple_) {
      return CopyPieces(
          [&](const StridedCopy& copy, Device&, Device&) { return stream.CopyStrided(copy); });
    }
    const std::lock_guard lock(workspace_->in_use);
    Mover mover(workspace_->buffers);
    const auto start = std::bind_front(&Mover::Start, &mover);
    if (schedule().relay()) return CopyRelayed(start, mover);
    if (schedule().pieces()) RETURN_IF_ERROR(CopyPieces(start));
    return mover.Finish();
  }

 private:
  using Start = absl::FunctionRef<absl::Status(const StridedCopy&, Device&, Device&)>;

  const Schedule& schedule() const { return plan_->schedule_; }

  std::vector<DeviceAddress> Hold(std::span<const ShardView> shards) {
    std::vector<DeviceAddress> locations;
    for (const auto& [view, offset] : shards) {
      if (view.storage()->allocation()) allocations_.push_back(view.storage()->allocation());
      // The offset of a shard without elements is not checked.
      locations.push_back({&view.device(), view.address() + std::min(offset, view.size())});
    }
    return locations;
  }

  absl::Status Copy(const Piece& piece, const DeviceAddress& to, const DeviceAddress& from,
                    Start start) const {
    return start({to.address + piece.to.offset, from.address + piece.from.offset,
                  schedule().source().element_bytes(), piece.axes},
                 *to.device, *from.device);
  }

  const DeviceAddress& SourceFor(const DeviceAddress& to, const Piece& piece) const {
    return from_[schedule().SourceShard(*to.device, piece.from.cell)];
  }

  // Calls `write` for each piece and each replica of its destination.
  absl::Status Scatter(
      const Pieces& pieces,
      absl::FunctionRef<absl::Status(const Piece&, const DeviceAddress&)> write) const {
    return pieces.ForEach([&](const Piece& piece) {
      for (std::size_t i = piece.to.cell; i < to_.size(); i += schedule().destination().cells()) {
        RETURN_IF_ERROR(write(piece, to_[i]));
      }
      return absl::OkStatus();
    });
  }

  absl::Status CopyPieces(Start start) const {
    return Scatter(*schedule().pieces(), [&](const Piece& piece, const DeviceAddress& to) {
      return Copy(piece, to, SourceFor(to, piece), start);
    });
  }

  absl::Status CopyRelayed(Start start, Mover& mover) const {
    const DeviceAddress& buffer = workspace_->relay;
    const auto gather = [&](const Pieces& pieces) {
      RETURN_IF_ERROR(pieces.ForEach([&](const Piece& piece) {
        return Copy(piece, buffer, SourceFor(buffer, piece), start);
      }));
      return mover.Finish();
    };
    const auto scatter = [&](const Pieces& pieces) {
      RETURN_IF_ERROR(Scatter(pieces, [&](const Piece& piece, const DeviceAddress& to) {
        return Copy(piece, to, buffer, start);
      }));
      return mover.Finish();
    };
    return schedule().relay()->Run(gather, scatter);
  }

  const std::shared_ptr<const CopyPlan> plan_;
  const std::shared_ptr<Workspace> workspace_;
  std::vector<std::shared_ptr<Allocation>> allocations_;
  const std::vector<DeviceAddress> to_;
  const std::vector<DeviceAddress> from_;
};

CopyPlan::CopyPlan(Schedule schedule, Charge charge, std::shared_ptr<StagingPool> staging)
    : schedule_(std::move(schedule)),
      charge_(std::move(charge)),
      staging_(std::move(staging)),
      is_simple_(IsSimple(schedule_)) {}

CopyPlanInfo CopyPlan::Describe() const {
  const auto part_bytes = static_cast<std::uint64_t>(schedule_.part_bytes());
  CopyPlanInfo info{.host_workspace_bytes = Mover::kSlots * part_bytes};
  for (const Device* device : schedule_.devices()) info.devices.push_back(device->info().id);
  for (const Device* gpu : schedule_.crossing_gpus()) {
    info.workspace_bytes[gpu->info().id] = part_bytes;
  }
  if (schedule_.relay()) {
    info.workspace_bytes[schedule_.relay_device().info().id] += schedule_.relay()->buffer_bytes();
  }
  return info;
}

absl::StatusOr<Operation> CopyPlan::Prepare(std::span<const ShardView> to,
                                            std::span<const ShardView> from,
                                            Allocate allocate) const {
  RETURN_IF_ERROR(CheckBounds(schedule_.destination(), to));
  RETURN_IF_ERROR(CheckBounds(schedule_.source(), from));
  RETURN_IF_ERROR(CheckApart(schedule_.destination(), to, schedule_.source(), from));
  for (const ShardView& shard : from) {
    if (const auto& allocation = shard.view.storage()->allocation()) {
      RETURN_IF_ERROR(OpenToPeers(schedule_, shard.view.device(), *allocation));
    }
  }
  ASSIGN_OR_RETURN(auto workspace, TakeWorkspace(allocate));
  const auto run = std::make_shared<const Run>(shared_from_this(), std::move(workspace), to, from);
  return Operation{
      .issue = [run](Stream& stream) { return run->Issue(stream); },
      .slow = !is_simple_ || IsSlow(*schedule_.devices().front(), schedule_.source().bytes()),
      .needs = run->Zeroings()};
}

absl::StatusOr<std::shared_ptr<CopyPlan::Workspace>> CopyPlan::TakeWorkspace(
    Allocate allocate) const {
  const std::lock_guard lock(mutex_);
  if (auto shared = workspace_.lock()) return shared;
  auto workspace = std::make_shared<Workspace>();
  const auto take = [&](std::int64_t size, Device* device) -> absl::StatusOr<DeviceAddress> {
    const absl::StatusOr<View> view = allocate(size, device);
    RETURN_IF_ERROR(Annotate(view.status(), "the plan's workspace"));
    workspace->storages.push_back(view->storage());
    return DeviceAddress{&view->device(), view->address()};
  };
  Mover::Buffers& buffers = workspace->buffers;
  buffers.part_bytes = schedule_.part_bytes();
  buffers.staging = staging_;
  if (buffers.part_bytes > 0) {
    ASSIGN_OR_RETURN(buffers.host, take(Mover::kSlots * buffers.part_bytes, nullptr));
  }
  for (Device* gpu : schedule_.crossing_gpus()) {
    ASSIGN_OR_RETURN(const DeviceAddress part, take(buffers.part_bytes, gpu));
    buffers.gpus[gpu] = part.address;
  }
  if (schedule_.relay()) {
    Device& device = schedule_.relay_device();
    ASSIGN_OR_RETURN(workspace->relay, take(schedule_.relay()->buffer_bytes(), &device));
    RETURN_IF_ERROR(OpenToPeers(schedule_, device, *workspace->storages.back()->allocation()));
  }
  workspace_ = workspace;
  return workspace;
}

}  // namespace gpumemd::server
