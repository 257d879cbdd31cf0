// The daemon's command line.

#pragma once

#include <sys/types.h>

#include <string>
#include <variant>
#include <vector>

#include "server/device/backend.h"
#include "server/memory/pools.h"

namespace gpumemd::server {

struct Options {
  std::vector<std::string> listen;
  bool insecure = false;
  mode_t socket_mode = 0660;
  BackendOptions backend;
  MemoryLimits limits;
};

// The options, or the status to exit with after help or an error has been printed.
std::variant<Options, int> ParseOptions(int argc, char** argv);

}  // namespace gpumemd::server
