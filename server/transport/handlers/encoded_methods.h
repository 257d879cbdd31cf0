#pragma once

#include <string_view>

#include "server/transport/ring/ring_connection.h"

namespace gpumemd::server {

// The MethodFinder for the calls that Handlers serves.
const EncodedMethod* FindEncodedMethod(std::string_view name);

}  // namespace gpumemd::server
