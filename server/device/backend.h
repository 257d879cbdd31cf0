// The choice of backend and devices, made once at start.

#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "server/device/device.h"
#include "server/sync/error_latch.h"

namespace gpumemd::server {

enum class BackendChoice : std::uint8_t { kAuto, kCuda, kVulkan, kCpu };

struct BackendOptions {
  BackendChoice choice = BackendChoice::kAuto;
  // Ordinals, ids or UUIDs; empty means all usable GPUs.
  std::vector<std::string> gpus;
  int cpu_devices = 1;
  // Split evenly between the CPU devices. A software renderer has as much again.
  std::uint64_t cpu_bytes = 0;
};

struct Backend {
  std::string name;
  // Why it was chosen, and why each GPU was left out, after a kLeftOutMarker.
  std::string reason;
  // GPUs first, so that the first is the default device. "cpu:0" is always there.
  std::vector<std::shared_ptr<Device>> devices;
  // Holds the error of a device that is lost.
  std::shared_ptr<ErrorLatch> fault = std::make_shared<ErrorLatch>();
};

// kAuto takes CUDA, or else Vulkan without its software renderers, or else the CPU. It fails rather
// than pass over an NVIDIA GPU that does not work.
absl::StatusOr<Backend> OpenBackend(const BackendOptions& options);

}  // namespace gpumemd::server
