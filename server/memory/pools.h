#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "server/memory/block_pool.h"

namespace gpumemd::server {

struct MemoryLimits {
  // For each device; never more than it has.
  std::optional<std::uint64_t> device_bytes;
  // Split evenly between the CPU devices.
  std::uint64_t pinned_bytes = 0;
};

// The most that one tenant may reserve, in whole blocks.
struct Quota {
  // For each device: by its id or UUID, else by its kind, such as "cuda", else by "*".
  std::map<std::string, std::uint64_t> device_bytes;
  // Split evenly between the CPU devices. Without it, each has as much again as its own quota.
  std::optional<std::uint64_t> pinned_bytes;
  // Of the state folder.
  std::optional<std::uint64_t> disk_bytes;
};

// The devices, each with its pool; CPU devices have a second one for pinned memory. Thread-safe.
class Pools {
 public:
  // The first of `devices` is the default one, and pins host memory.
  Pools(const std::vector<std::shared_ptr<Device>>& devices, const MemoryLimits& limits);

  absl::StatusOr<Device*> FindDevice(std::string_view name) const;
  absl::StatusOr<std::shared_ptr<BlockPool>> FindPool(std::string_view device, bool pinned) const;

  absl::StatusOr<std::vector<DeviceInfo>> ListDevices() const;
  // Fills in the figures about memory, counting and listing only `tenants`.
  Usage GetUsage(const std::set<std::string>& tenants) const;

  // Replaces all quotas, or fails and changes none. A device that this host lacks is no error.
  absl::Status SetQuotas(const std::map<std::string, Quota>& quotas);

 private:
  // All three are indexed by device.
  std::vector<DeviceInfo> infos_;
  std::vector<std::shared_ptr<BlockPool>> pools_;
  std::vector<std::shared_ptr<BlockPool>> pinned_pools_;  // Null for a GPU.
};

}  // namespace gpumemd::server
