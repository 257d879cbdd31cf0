#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/device/device.h"
#include "server/sync/error_latch.h"

namespace gpumemd::server {

// A GPU that a driver shows, usable or not.
struct VisibleGpu {
  std::string id;
  // Empty if the GPU does not answer.
  std::string uuid;
  bool is_nvidia = false;
  // Whether it is a software renderer.
  bool is_software = false;
  // Whether a context of the daemon's would keep all other processes from having one.
  bool exclusive = false;
  // Makes its context. An error that only a new process recovers from is also stored in `fault`.
  std::function<absl::StatusOr<std::shared_ptr<Device>>(std::shared_ptr<ErrorLatch> fault)> open;
};

}  // namespace gpumemd::server
