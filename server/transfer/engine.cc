#include "server/transfer/engine.h"

#include "common/status.h"
#include "server/device/cpu/host_block.h"

namespace gpumemd::server {

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(Backend backend,
                                                       const MemoryLimits& limits) {
  std::shared_ptr<StagingPool> staging;
  if (Device& first = *backend.devices.front(); !first.is_cpu()) {
    ASSIGN_OR_RETURN(auto block, HostBlock::Create(StagingPool::kPoolBytes));
    ASSIGN_OR_RETURN(block, first.Pin(std::move(block)));
    staging = std::make_shared<StagingPool>(std::move(block));
  }
  return std::unique_ptr<Engine>(new Engine(std::move(backend), std::move(staging), limits));
}

Engine::Engine(Backend backend, std::shared_ptr<StagingPool> staging, const MemoryLimits& limits)
    : backend_(std::move(backend)),
      staging_(std::move(staging)),
      pools_(backend_.devices, limits),
      leases_(*backend_.devices.front(), executor_) {}

Engine::~Engine() {
  Close();
  executor_.Stop();
}

void Engine::Close() {
  absl::Status reason = status();
  reason.Update(Error(Reason::kShuttingDown, "the daemon is shutting down"));
  leases_.Close(reason);
}

absl::Status Engine::status() const {
  RETURN_IF_ERROR(backend_.fault->status());
  return leases_.status();
}

DaemonInfo Engine::GetInfo() const {
  return {.version = GPUMEMD_VERSION,
          .instance = fmt::format("{:016x}", leases_.instance()),
          .backend = backend_.name,
          .backend_reason = backend_.reason,
          .limits = kLimits};
}

Usage Engine::GetUsage() const {
  Usage usage = pools_.GetUsage();
  for (const auto& lease : leases_.List()) {
    ++usage.leases;
    usage.handles += lease->handle_count();
  }
  usage.bundles = bundles_.size();
  return usage;
}

}  // namespace gpumemd::server
