// What a daemon reports about itself. proto/gpumemd/v1 documents each field of the same name.

#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gpumemd {

struct Limits {
  std::uint64_t message_bytes = 0;
  std::uint64_t batch_operations = 0;
  std::uint64_t batch_download_bytes = 0;
  std::uint64_t queued_operations = 0;
  std::uint64_t bundle_tensors = 0;
  std::uint64_t manifest_bytes = 0;
  std::uint64_t leases = 0;
  std::uint64_t bundles = 0;
  std::uint64_t calls_in_flight = 0;
  std::uint64_t handles = 0;
  std::uint64_t streams = 0;
  std::uint64_t events = 0;
  std::uint64_t plans = 0;
  std::uint64_t claims = 0;
  std::uint64_t exports = 0;
  std::uint64_t plan_shards = 0;
  std::uint64_t bookkeeping_bytes = 0;
};

// The values are those of the protocol's Role. Each may do all that those before it may.
enum class Role : std::uint8_t { kReadOnly = 1, kReadWrite, kAdmin };

// "read-only", "read-write" or "admin".
constexpr std::string_view RoleName(Role role) {
  if (role == Role::kAdmin) return "admin";
  return role == Role::kReadWrite ? "read-write" : "read-only";
}

struct DaemonInfo {
  std::string version;
  std::string instance;
  std::string backend;
  std::string backend_reason;
  Limits limits;
  std::string tenant;
  Role role = Role::kReadOnly;
  bool may_map = false;
  std::vector<std::string> model_roots;
  bool has_state_dir = false;
};

struct DeviceInfo {
  std::string id;
  std::string name;
  std::string uuid;
  std::uint64_t total_bytes = 0;
  std::uint64_t free_bytes = 0;
  std::uint32_t compute_capability_major = 0;
  std::uint32_t compute_capability_minor = 0;
  std::uint32_t multiprocessors = 0;
  std::uint32_t warp_size = 0;
  std::uint32_t threads_per_block = 0;
  std::uint32_t threads_per_multiprocessor = 0;
  std::uint32_t blocks_per_multiprocessor = 0;
  std::uint32_t registers_per_multiprocessor = 0;
  std::uint32_t shared_bytes_per_multiprocessor = 0;
  bool fp64 = false;
  bool unified_addressing = false;
  bool managed_memory = false;
  bool tensor_cores = false;
  bool bf16 = false;
  bool vmm_export = false;
  bool pins_shared_memory = false;
  std::string driver;
  std::string driver_uuid;
  std::uint32_t vulkan_memory_type = 0;

  // "cuda", "vulkan" or "cpu".
  std::string_view kind() const { return std::string_view(id).substr(0, id.find(':')); }
  bool is_cpu() const { return id.starts_with("cpu"); }
};

struct MemoryUsage {
  std::uint64_t used_bytes = 0;
  std::uint64_t reserved_bytes = 0;
  std::uint64_t exported_bytes = 0;
  std::uint64_t pinned_bytes = 0;
  std::uint64_t staging_bytes = 0;
};

struct DeviceUsage : MemoryUsage {
  std::uint64_t cached_bytes = 0;
  std::uint64_t limit_bytes = 0;
  std::uint64_t pinned_limit_bytes = 0;
};

// The values are those of the protocol's KeeperState.
enum class KeeperState : std::uint8_t { kNone = 1, kAttached, kAway };

// "none", "attached" or "away".
constexpr std::string_view KeeperStateName(KeeperState state) {
  if (state == KeeperState::kAttached) return "attached";
  return state == KeeperState::kAway ? "away" : "none";
}

struct StrandedBundle {
  std::string tenant;
  std::string name;
  std::string cause;
};

// In both, the inherited fields are the totals over all devices.
struct TenantUsage : MemoryUsage {
  std::map<std::string, DeviceUsage> devices;
  std::uint64_t leases = 0;
  std::uint64_t bundles = 0;
  std::uint64_t bundle_bytes = 0;
  std::map<std::string, std::uint64_t> transferred_bytes;
  std::uint64_t host_bytes = 0;
  std::uint64_t disk_bytes = 0;
  std::uint64_t disk_limit_bytes = 0;
  std::uint64_t hits = 0;
  std::uint64_t evictions = 0;
  std::uint64_t wakes = 0;
  std::uint64_t wake_us = 0;
};

struct Usage : MemoryUsage {
  std::map<std::string, DeviceUsage> devices;
  std::map<std::string, TenantUsage> tenants;
  std::uint64_t leases = 0;
  std::uint64_t handles = 0;
  std::uint64_t bundles = 0;
  KeeperState keeper = KeeperState::kNone;
  std::uint64_t unkept_bundles = 0;
  std::vector<StrandedBundle> stranded_bundles;
};

struct LeaseInfo {
  std::uint64_t id = 0;
  std::string tenant;
  std::string label;
  std::string peer;
  std::chrono::system_clock::time_point opened;
  std::uint64_t handles = 0;
  std::map<std::string, std::uint64_t> held_bytes;
  std::map<std::string, std::uint64_t> mapped_bytes;
  bool ended = false;
};

struct BufferInfo {
  std::string handle;
  std::string device;
  std::uint64_t size_bytes = 0;
  bool read_only = false;
  bool pinned = false;
};

// The values are those of the protocol's Tier.
enum class Tier : std::uint8_t { kDevice = 1, kHost, kDisk, kSource };

// "device", "host", "disk" or "source".
constexpr std::string_view TierName(Tier tier) {
  if (tier == Tier::kDevice) return "device";
  if (tier == Tier::kHost) return "host";
  return tier == Tier::kDisk ? "disk" : "source";
}

// When a new version is written to the daemon's state folder, if it has one. The values are those
// of the protocol's Durability.
enum class Durability : std::uint8_t { kNow, kLater, kNone };

struct BundleInfo {
  std::string name;
  std::uint64_t version = 0;
  std::uint64_t tensor_count = 0;
  std::map<std::string, std::uint64_t> resident_bytes;
  std::chrono::system_clock::time_point published;
  std::uint64_t holder_count = 0;
  std::string source_path;
  bool moved = false;
  bool kept = false;
  Tier tier = Tier::kDevice;
  std::map<std::string, std::uint64_t> device_bytes;
  std::uint64_t host_bytes = 0;
  std::uint64_t disk_bytes = 0;
  bool locked = false;
  bool durable = false;
  std::chrono::system_clock::time_point last_used;
  std::uint64_t hits = 0;
  std::uint64_t evictions = 0;
  std::uint64_t wakes = 0;
  std::uint64_t wake_us = 0;
  bool follows = false;
};

using Metadata = std::map<std::string, std::string>;

struct BundleDescription {
  BundleInfo bundle;
  std::vector<LeaseInfo> holders;
  Metadata metadata;
};

// As an expected version: the name must not exist.
inline constexpr std::uint64_t kAbsent = 0;

}  // namespace gpumemd
