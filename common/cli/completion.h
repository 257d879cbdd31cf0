// The scripts in shells/ complete a command line by running `PROGRAM --complete WORD...`.

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace gpumemd::cli {

// Gives the values of an argument that is called NAME.
using NameLister = std::function<std::vector<std::string>()>;

// If the arguments begin with --complete, prints what the last of them may become, one to a line
// with a tab and its help, and returns the exit status. A status of 1 tells the shell to offer
// files instead.
std::optional<int> AnswerCompletion(const CLI::App& app, int argc, char** argv,
                                    const NameLister& list_names = {});

}  // namespace gpumemd::cli
