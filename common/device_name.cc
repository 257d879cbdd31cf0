#include "common/device_name.h"

#include "common/status.h"

namespace gpumemd {
namespace {

bool Matches(const DeviceInfo& device, std::string_view name) {
  if (name.empty() || name == device.id || name == device.kind()) return true;
  return SameUuid(name, device.uuid);
}

}  // namespace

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
