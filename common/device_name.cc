#include "common/device_name.h"

#include "absl/strings/ascii.h"
#include "common/status.h"

namespace gpumemd {
namespace {

// In lower case, and with "gpu-" for "mig-".
std::string CanonicalUuid(std::string_view uuid) {
  std::string text = absl::AsciiStrToLower(std::string(uuid));
  if (text.starts_with("mig-")) text.replace(0, 3, "gpu");
  return text;
}

bool Matches(const DeviceInfo& device, std::string_view name) {
  if (name.empty() || name == device.id || name == (device.is_cpu() ? "cpu" : "cuda")) return true;
  return SameUuid(name, device.uuid);
}

}  // namespace

bool SameUuid(std::string_view name, std::string_view uuid) {
  constexpr std::size_t kBareUuid = 36;
  return (name.size() == kBareUuid || name.size() == uuid.size()) &&
         CanonicalUuid(uuid).ends_with(CanonicalUuid(name));
}

std::string WithGpuPrefix(std::string uuid) {
  if (uuid.starts_with("MIG-")) uuid.replace(0, 3, "GPU");
  return uuid;
}

absl::StatusOr<std::size_t> FindDevice(std::span<const DeviceInfo> devices, std::string_view name) {
  for (std::size_t i = 0; i < devices.size(); ++i) {
    if (Matches(devices[i], name)) return i;
  }
  std::string known;
  for (const DeviceInfo& device : devices) known += (known.empty() ? "" : ", ") + device.id;
  return Error(Reason::kUnknownDevice, "there is no device {}; the devices are {}", Quote(name),
               known);
}

}  // namespace gpumemd
