#pragma once

#include <cstdint>
#include <memory>

#include "server/device/device.h"

namespace gpumemd::server {

// The device "cpu:`index`", which stands for `capacity` bytes of host memory.
std::shared_ptr<Device> MakeCpuDevice(int index, std::uint64_t capacity);

}  // namespace gpumemd::server
