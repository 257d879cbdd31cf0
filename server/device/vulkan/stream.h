#pragma once

#include <memory>

#include "server/device/device.h"
#include "server/device/vulkan/queues.h"

namespace gpumemd::server::vulkan {

std::unique_ptr<Stream> MakeStream(std::shared_ptr<Queues> queues);

}  // namespace gpumemd::server::vulkan
