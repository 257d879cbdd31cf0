// What a daemon reports about itself. proto/gpumemd/v1 documents each field of the same name.

#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace gpumemd {

struct Limits {
  std::uint64_t message_bytes = 0;
  std::uint64_t batch_operations = 0;
  std::uint64_t batch_download_bytes = 0;
  std::uint64_t queued_operations = 0;
  std::uint64_t bundle_tensors = 0;
};

struct DaemonInfo {
  std::string version;
  std::string instance;
  std::string backend;
  std::string backend_reason;
  Limits limits;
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

// The inherited fields are the totals over all devices.
struct Usage : MemoryUsage {
  std::map<std::string, DeviceUsage> devices;
  std::map<std::string, MemoryUsage> tenants;
  std::uint64_t leases = 0;
  std::uint64_t handles = 0;
  std::uint64_t bundles = 0;
};

struct BufferInfo {
  std::string handle;
  std::string device;
  std::uint64_t size_bytes = 0;
  bool read_only = false;
  bool pinned = false;
};

struct BundleInfo {
  std::string name;
  std::uint64_t version = 0;
  std::uint64_t tensor_count = 0;
  std::map<std::string, std::uint64_t> resident_bytes;
  std::chrono::system_clock::time_point published;
};

using Metadata = std::map<std::string, std::string>;

// As an expected version: the name must not exist.
inline constexpr std::uint64_t kAbsent = 0;

}  // namespace gpumemd
