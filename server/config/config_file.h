// Where a flag's value comes from when the command line has none. Both throw CLI::ParseError, and
// leave alone the flags that have a value, so the order of the calls is the precedence.

#pragma once

#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace gpumemd::server {

// Reads --some-flag from $GPUMEMD_SOME_FLAG. Returns a warning for each variable that looks like a
// misspelling: others' variables share the prefix, so an unknown one cannot be an error.
std::vector<std::string> ApplyEnvironment(CLI::App& app);

// Reads --some-flag from the key some-flag or some_flag of a TOML file. Checks its models, and
// returns its text.
std::string ApplyConfigFile(CLI::App& app, const std::string& path);

}  // namespace gpumemd::server
