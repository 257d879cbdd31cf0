#pragma once

#include <cstdint>
#include <memory>

#include "server/device/cpu/host_memory_limiter.h"
#include "server/device/device.h"

namespace gpumemd::server {

// The device "cpu:`index`", which stands for `capacity` bytes of host memory. All CPU devices
// share one `limiter`.
std::shared_ptr<Device> MakeCpuDevice(int index, std::uint64_t capacity,
                                      std::shared_ptr<HostMemoryLimiter> limiter);

}  // namespace gpumemd::server
