// The Export call, which the core leaves to its user's gRPC. memory.proto documents these messages.

#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"
#include "gpumemd/core.h"

namespace gpumemd::core {

using WantedPlace = gpumemd_wanted_place;
using ExportedRange = gpumemd_exported_range;

struct ExportRequest {
  std::vector<const char*> handles;
  bool writable = false;
  std::vector<WantedPlace> wanted_places;
};

inline bool IsVulkanDevice(std::string_view id) { return id.starts_with("vulkan"); }

// Fails for a device whose memory has no addresses in a client.
inline Status ExpectMappable(std::string_view device) {
  if (!IsVulkanDevice(device)) return OkStatus();
  return Error(Reason::kUnsupported,
               "the memory of {} cannot be mapped, as only Vulkan reaches it: export the buffer to "
               "Vulkan, download it, or use the device \"cpu\"",
               device);
}

struct ExportedBlock {
  bool on_host() const { return device.starts_with("cpu"); }

  std::string device;
  std::string device_uuid;
  std::uint64_t size_bytes = 0;
};

struct ExportResponse {
  std::string ticket;
  std::uint64_t lock_offset = 0;
  std::vector<ExportedBlock> blocks;
  std::vector<ExportedRange> ranges;
};

using Exporter = std::function<StatusOr<ExportResponse>(const ExportRequest&)>;

}  // namespace gpumemd::core
