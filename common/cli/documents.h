// The man page and the shells' completion scripts, which the build embeds in each program.

#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace CLI {
class App;
}

namespace gpumemd::cli {

// Writes one to standard output. `kind` is man, bash, zsh or fish.
absl::Status PrintDocument(std::string_view kind);

// Adds `--generate KIND`, which prints that document and ends parsing as --help does.
void AddGenerateFlag(CLI::App& app);

}  // namespace gpumemd::cli
