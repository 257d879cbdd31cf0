// A command line's definitions as plain data, and what is written from them.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/cli/documents.h"

namespace gpumemd::cli {

// An option, or an argument.
struct Parameter {
  enum class Kind : std::uint8_t { kFlag, kText, kFile, kFolder, kChoice, kListed };

  std::vector<std::string> flags;  // With their dashes. An argument has none.
  Kind kind = Kind::kFlag;
  std::string value;    // What to call it, such as "SIZE".
  std::string choices;  // Separated by spaces; for kListed, the listing's arguments.
  std::string help;
  std::string variable;
  bool required = false;
};

struct Command {
  std::string name;
  std::string help;
  std::string details;
  std::vector<Parameter> options;  // A program's also apply after its command.
  std::vector<Parameter> arguments;
  std::vector<Command> commands;
};

std::string ManPage(const Command& program, const Manual& manual);
std::string BashCompletion(const Command& program);
std::string ZshCompletion(const Command& program);
std::string FishCompletion(const Command& program);

}  // namespace gpumemd::cli
