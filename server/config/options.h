// The daemon's settings, from its command line, its environment and its configuration file.

#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "server/auth/authenticator.h"
#include "server/device/backend.h"
#include "server/engine/engine.h"
#include "server/log/log.h"
#include "server/net/listener.h"

namespace gpumemd::server {

inline constexpr std::string_view kNoKeeper = "none";

struct Options {
  // The file with the declared models; empty for none.
  std::string config;
  std::string config_text;
  std::vector<std::string> addresses;
  ListenOptions listen;
  // Both are empty for none.
  std::string health_address;
  std::string metrics_address;
  ListenOptions metrics_listen;
  AuthOptions auth;
  BackendOptions backend;
  EngineOptions engine;
  // The keeper's socket, or kNoKeeper; empty for a keeper of the daemon's own.
  std::string keeper;
  LogOptions log;
  // To be logged, once the log is set up.
  std::vector<std::string> warnings;
};

// The options, or the status to exit with after help or an error has been printed.
std::variant<Options, int> ParseOptions(int argc, char** argv);

}  // namespace gpumemd::server
