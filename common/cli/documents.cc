// Compiled for each program, with GPUMEMD_DOCUMENTS as the folder of that program's documents.

#include "common/cli/documents.h"

#include <CLI/CLI.hpp>
#include <iostream>

#include "common/base/embed.h"
#include "common/status.h"

GPUMEMD_EMBED(gpumemd_man_page, GPUMEMD_DOCUMENTS "/man");
GPUMEMD_EMBED(gpumemd_bash_script, GPUMEMD_DOCUMENTS "/bash");
GPUMEMD_EMBED(gpumemd_zsh_script, GPUMEMD_DOCUMENTS "/zsh");
GPUMEMD_EMBED(gpumemd_fish_script, GPUMEMD_DOCUMENTS "/fish");

namespace gpumemd::cli {

absl::Status PrintDocument(std::string_view kind) {
  const std::string_view text = kind == "bash"   ? gpumemd_bash_script
                                : kind == "zsh"  ? gpumemd_zsh_script
                                : kind == "fish" ? gpumemd_fish_script
                                                 : gpumemd_man_page;
  if (text.empty()) {
    return Error(Reason::kUnsupported, "this build has no man page; build again with lowdown");
  }
  std::cout << text;
  return absl::OkStatus();
}

void AddGenerateFlag(CLI::App& app) {
  const auto print = [](const std::string& kind) {
    const absl::Status status = PrintDocument(kind);
    if (!status.ok()) throw CLI::ValidationError("--generate", MessageOf(status));
    throw CLI::Success();
  };
  app.add_option_function<std::string>("--generate", print,
                                       "Print the man page, or the completions for a shell")
      ->check(CLI::IsMember({"man", "bash", "zsh", "fish"}))
      ->configurable(false);
}

}  // namespace gpumemd::cli
