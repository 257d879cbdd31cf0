// A program's man page and shell completions, made from its CLI11 definitions.
//
// An option's type name decides how its value completes: FILE and PATH as files, DIR as folders,
// and one that is checked with CLI::IsMember as those members. The same goes for an argument's
// name.

#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace CLI {
class App;
}

namespace gpumemd::cli {

// What the definitions do not say.
struct Manual {
  int section = 1;
  // Titles and texts, to follow the options. An empty line ends a paragraph, and a line with a tab
  // in it is a term and its meaning.
  std::vector<std::pair<std::string, std::string>> sections;
  // By type name: the arguments that make the program print the possible values, one to a line.
  std::map<std::string, std::string> listings;
};

// `kind` is man, bash, zsh or fish.
std::string Generate(const CLI::App& app, const Manual& manual, std::string_view kind);

// Adds `--generate KIND`, which prints that and ends parsing as --help does.
void AddGenerateFlag(CLI::App& app, Manual manual);

}  // namespace gpumemd::cli
