// What a daemon reports about itself, as plain values. Each struct names the message of
// proto/gpumemd/v1 that documents its fields. Maps of bytes are keyed by device id, unless a
// comment says otherwise.

#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace gpumemd {

// What the daemon refuses with Reason::kLimitExceeded. See Limits in daemon.proto.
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

// What a client's credentials allow. Each role may do all that those before it may. The values are
// those of Role in daemon.proto.
enum class Role : std::uint8_t { kReadOnly = 1, kReadWrite, kAdmin };

// "read-only", "read-write" or "admin".
constexpr std::string_view RoleName(Role role) {
  if (role == Role::kAdmin) return "admin";
  return role == Role::kReadWrite ? "read-write" : "read-only";
}

// The daemon, and what it allows this client. See GetInfoResponse in daemon.proto.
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

// One GPU or CPU device. Fields that its backend does not report are zero or empty. See Device in
// daemon.proto.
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

// See MemoryUsage in daemon.proto.
struct MemoryUsage {
  std::uint64_t used_bytes = 0;
  std::uint64_t reserved_bytes = 0;
  std::uint64_t exported_bytes = 0;
  std::uint64_t pinned_bytes = 0;
  std::uint64_t staging_bytes = 0;
};

// The memory use and the limits of one device. See DeviceUsage in daemon.proto.
struct DeviceUsage : MemoryUsage {
  std::uint64_t cached_bytes = 0;
  std::uint64_t limit_bytes = 0;
  std::uint64_t pinned_limit_bytes = 0;
};

// Whether a keeper holds the daemon's bundles. The values are those of KeeperState in daemon.proto.
enum class KeeperState : std::uint8_t { kNone = 1, kAttached, kAway };

// "none", "attached" or "away".
constexpr std::string_view KeeperStateName(KeeperState state) {
  if (state == KeeperState::kAttached) return "attached";
  return state == KeeperState::kAway ? "away" : "none";
}

// A saved bundle that this daemon could not adopt. See StrandedBundle in daemon.proto.
struct StrandedBundle {
  std::string tenant;
  std::string name;
  std::string cause;
};

// One tenant's share. The inherited fields are totals over all devices. See TenantUsage in
// daemon.proto.
struct TenantUsage : MemoryUsage {
  std::map<std::string, DeviceUsage> devices;
  std::uint64_t leases = 0;
  std::uint64_t bundles = 0;
  std::uint64_t bundle_bytes = 0;
  // By operation, such as "upload".
  std::map<std::string, std::uint64_t> transferred_bytes;
  std::uint64_t host_bytes = 0;
  std::uint64_t disk_bytes = 0;
  std::uint64_t disk_limit_bytes = 0;
  std::uint64_t hits = 0;
  std::uint64_t evictions = 0;
  std::uint64_t wakes = 0;
  std::uint64_t wake_us = 0;
};

// The result of Client::GetUsage. The inherited fields are totals over all devices. See
// GetUsageResponse in daemon.proto.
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

// One client, and the memory that it holds. See LeaseInfo in daemon.proto.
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

// A handle, and what it refers to. See Buffer in memory.proto.
struct BufferInfo {
  std::string handle;
  std::string device;
  std::uint64_t size_bytes = 0;
  bool read_only = false;
  bool pinned = false;
};

// The fastest place that has a bundle's bytes. The values are those of Tier in bundle.proto.
enum class Tier : std::uint8_t { kDevice = 1, kHost, kDisk, kSource };

// "device", "host", "disk" or "source".
constexpr std::string_view TierName(Tier tier) {
  if (tier == Tier::kDevice) return "device";
  if (tier == Tier::kHost) return "host";
  return tier == Tier::kDisk ? "disk" : "source";
}

// When a new version is written to the daemon's state folder, if it has one: before Publish
// returns, soon afterwards, or only if it must leave memory. The values are those of Durability in
// bundle.proto.
enum class Durability : std::uint8_t { kNow, kLater, kNone };

// One version of a published name. See BundleInfo in bundle.proto.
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

// The result of Client::DescribeBundle. See DescribeBundleResponse in bundle.proto.
struct BundleDescription {
  BundleInfo bundle;
  std::vector<LeaseInfo> holders;
  Metadata metadata;
};

// As an expected version: the name must not exist.
inline constexpr std::uint64_t kAbsent = 0;

}  // namespace gpumemd
