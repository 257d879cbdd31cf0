#include "server/memory/pools.h"

#include <algorithm>

#include "common/device_name.h"
#include "common/status.h"

namespace gpumemd::server {
namespace {

void Add(MemoryUsage& sum, const MemoryUsage& part) {
  sum.used_bytes += part.used_bytes;
  sum.reserved_bytes += part.reserved_bytes;
  sum.exported_bytes += part.exported_bytes;
  sum.pinned_bytes += part.pinned_bytes;
  sum.staging_bytes += part.staging_bytes;
}

void Add(Usage& usage, const BlockPool& pool) {
  const BlockPool::Report report = pool.report();
  DeviceUsage& device = usage.devices[pool.device().info().id];
  device.cached_bytes += report.cached_bytes;
  (pool.pinned() ? device.pinned_limit_bytes : device.limit_bytes) = pool.limit();
  for (const auto& [tenant, account] : report.tenants) {
    Add(usage, account);
    Add(device, account);
    Add(usage.tenants[tenant], account);
  }
}

}  // namespace

Pools::Pools(const std::vector<std::shared_ptr<Device>>& devices, const MemoryLimits& limits) {
  const auto cpus = std::ranges::count_if(devices, &Device::is_cpu);
  for (const std::shared_ptr<Device>& device : devices) {
    const std::uint64_t total = device->info().total_bytes;
    const std::uint64_t limit = std::min(total, limits.device_bytes.value_or(total));
    infos_.push_back(device->info());
    pools_.push_back(std::make_shared<BlockPool>(device, nullptr, limit));
    pinned_pools_.push_back(
        device->is_cpu()
            ? std::make_shared<BlockPool>(device, devices.front(), limits.pinned_bytes / cpus)
            : nullptr);
  }
}

absl::StatusOr<Device*> Pools::FindDevice(std::string_view name) const {
  ASSIGN_OR_RETURN(const auto pool, FindPool(name, /*pinned=*/false));
  return &pool->device();
}

absl::StatusOr<std::shared_ptr<BlockPool>> Pools::FindPool(std::string_view device,
                                                           bool pinned) const {
  if (pinned && device.empty()) device = "cpu";
  ASSIGN_OR_RETURN(const std::size_t index, gpumemd::FindDevice(infos_, device));
  if (!pinned) return pools_[index];
  if (pinned_pools_[index]) return pinned_pools_[index];
  return Error(Reason::kInvalidArgument, "only host memory can be pinned, and {} is a GPU",
               infos_[index].id);
}

absl::StatusOr<std::vector<DeviceInfo>> Pools::ListDevices() const {
  std::vector<DeviceInfo> devices = infos_;
  for (std::size_t i = 0; i < devices.size(); ++i) {
    ASSIGN_OR_RETURN(devices[i].free_bytes, pools_[i]->FreeBytes());
  }
  return devices;
}

Usage Pools::GetUsage() const {
  Usage usage;
  for (std::size_t i = 0; i < pools_.size(); ++i) {
    Add(usage, *pools_[i]);
    if (pinned_pools_[i]) Add(usage, *pinned_pools_[i]);
  }
  return usage;
}

}  // namespace gpumemd::server
