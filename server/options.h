// The daemon's command line.

#pragma once

#include <string>
#include <variant>
#include <vector>

#include "server/device/backend.h"
#include "server/memory/pools.h"
#include "server/rpc/listener.h"

namespace gpumemd::server {

struct Options {
  std::vector<std::string> addresses;
  ListenOptions listen;
  BackendOptions backend;
  MemoryLimits limits;
};

// The options, or the status to exit with after help or an error has been printed.
std::variant<Options, int> ParseOptions(int argc, char** argv);

}  // namespace gpumemd::server
