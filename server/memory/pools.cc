#include "server/memory/pools.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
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

void Add(Usage& usage, const BlockPool& pool, const std::set<std::string>& tenants) {
  const std::string& id = pool.device().info().id;
  const auto limit = pool.pinned() ? &DeviceUsage::pinned_limit_bytes : &DeviceUsage::limit_bytes;
  BlockPool::Report report = pool.report();
  DeviceUsage& device = usage.devices[id];
  device.cached_bytes += report.cached_bytes;
  device.*limit = pool.limit();
  for (const std::string& name : tenants) {
    const MemoryUsage& account = report.tenants[name];
    TenantUsage& tenant = usage.tenants[name];
    tenant.devices[id].*limit = pool.LimitFor(name);
    Add(usage, account);
    Add(device, account);
    Add(tenant, account);
    Add(tenant.devices[id], account);
  }
}

bool IsQuotaKey(std::string_view key) {
  if (key.starts_with("GPU-") || key.starts_with("MIG-") || key.starts_with("CPU-")) {
    return key.size() == 40;
  }
  const std::string_view kind = key.substr(0, key.find(':'));
  if (kind != "cuda" && kind != "vulkan" && kind != "cpu") return key == "*";
  if (kind == key) return true;
  const std::string_view ordinal = key.substr(kind.size() + 1);
  return !ordinal.empty() && (ordinal == "0" || !ordinal.starts_with('0')) &&
         std::ranges::all_of(ordinal, absl::ascii_isdigit);
}

std::optional<std::uint64_t> QuotaOn(const DeviceInfo& device, const Quota& quota) {
  for (const std::string_view key :
       std::array<std::string_view, 4>{device.id, device.uuid, device.kind(), "*"}) {
    for (const auto& [name, bytes] : quota.device_bytes) {
      if (name == key || SameUuid(name, key)) return bytes;
    }
  }
  return std::nullopt;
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

Usage Pools::GetUsage(const std::set<std::string>& tenants) const {
  Usage usage;
  for (std::size_t i = 0; i < pools_.size(); ++i) {
    Add(usage, *pools_[i], tenants);
    if (pinned_pools_[i]) Add(usage, *pinned_pools_[i], tenants);
  }
  return usage;
}

absl::Status Pools::SetQuotas(const std::map<std::string, Quota>& quotas) {
  for (const auto& [tenant, quota] : quotas) {
    for (const auto& [key, bytes] : quota.device_bytes) {
      if (IsQuotaKey(key)) continue;
      return Error(
          Reason::kInvalidArgument,
          R"(tenant {} has a quota for {}, which is no device id, UUID, "cuda", "vulkan", "cpu" or "*")",
          Quote(tenant), Quote(key));
    }
  }
  const auto cpus = std::ranges::count_if(infos_, &DeviceInfo::is_cpu);
  for (std::size_t i = 0; i < pools_.size(); ++i) {
    PoolAccounts::Quotas plain;
    PoolAccounts::Quotas pinned;
    for (const auto& [tenant, quota] : quotas) {
      if (const auto bytes = QuotaOn(infos_[i], quota)) plain[tenant] = pinned[tenant] = *bytes;
      if (const auto bytes = quota.pinned_bytes) pinned[tenant] = *bytes / cpus;
    }
    pools_[i]->SetQuotas(std::move(plain));
    if (pinned_pools_[i]) pinned_pools_[i]->SetQuotas(std::move(pinned));
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::server
