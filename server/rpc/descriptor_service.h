#pragma once

#include "common/unique_fd.h"
#include "server/transfer/engine.h"

namespace gpumemd::server {

// Serves one connection to a descriptor socket, on the engine's executor, until its client or the
// engine closes. The mappings that it made end with it.
void ServeDescriptors(Engine& engine, UniqueFd socket);

}  // namespace gpumemd::server
