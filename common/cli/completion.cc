#include "common/cli/completion.h"

#include <CLI/CLI.hpp>
#include <iostream>
#include <span>

#include "absl/strings/str_split.h"

namespace gpumemd::cli {
namespace {

// Where the words before the cursor leave off.
struct Position {
  const CLI::App* command;
  const CLI::Option* awaiting_value = nullptr;
  std::size_t arguments = 0;
};

const CLI::Option* FindFlag(const CLI::App& command, const std::string& flag) {
  const CLI::Option* option = command.get_option_no_throw(flag);
  const CLI::App* parent = command.get_parent();
  return option == nullptr && parent != nullptr ? FindFlag(*parent, flag) : option;
}

Position Locate(const CLI::App& app, std::span<char*> words) {
  Position at{&app};
  for (const std::string word : words) {
    if (std::exchange(at.awaiting_value, nullptr) != nullptr) continue;
    const auto named = at.command->get_subcommands(
        [&word](const CLI::App* command) { return command->check_name(word); });
    if (word.size() > 1 && word.starts_with('-')) {
      const CLI::Option* option = FindFlag(*at.command, word);
      if (option != nullptr && option->get_items_expected_max() > 0) at.awaiting_value = option;
    } else if (!named.empty()) {
      at.command = named.front();
    } else {
      ++at.arguments;
    }
  }
  return at;
}

const CLI::Option* NextArgument(const Position& at) {
  const auto arguments = at.command->get_options(&CLI::Option::get_positional);
  if (at.arguments < arguments.size()) return arguments[at.arguments];
  const bool repeats = !arguments.empty() && at.command->get_allow_extras();
  return repeats ? arguments.back() : nullptr;
}

// CLI11 shows the choices of CLI::IsMember in the type's name, as "TEXT:{auto,cpu}".
std::vector<std::string> Choices(const CLI::Option& option) {
  const std::string type = option.get_type_name();
  const std::size_t start = type.find('{') + 1;
  if (start == 0) return {};
  return absl::StrSplit(type.substr(start, type.find('}') - start), ',');
}

}  // namespace

std::optional<int> AnswerCompletion(const CLI::App& app, int argc, char** argv,
                                    const NameLister& list_names) {
  if (argc < 3 || std::string_view(argv[1]) != "--complete") return std::nullopt;
  const std::string typed = argv[argc - 1];
  const auto offer = [&typed](const std::string& word, const std::string& help = "") {
    if (word.starts_with(typed)) std::cout << word << '\t' << help << '\n';
  };
  const Position at = Locate(app, std::span(argv + 2, argc - 3));
  const CLI::Option* option = at.awaiting_value;
  std::string prefix;
  if (option == nullptr && typed.starts_with('-') && typed.find('=') != std::string::npos) {
    prefix = typed.substr(0, typed.find('=') + 1);
    option = FindFlag(*at.command, typed.substr(0, typed.find('=')));
  } else if (option == nullptr && typed.starts_with('-')) {
    for (const CLI::App* scope = at.command; scope != nullptr; scope = scope->get_parent()) {
      for (const CLI::Option* flag : scope->get_options()) {
        for (const auto& name : flag->get_lnames()) offer("--" + name, flag->get_description());
      }
    }
  } else if (option == nullptr) {
    for (const CLI::App* command : at.command->get_subcommands({})) {
      offer(command->get_name(), command->get_description());
    }
    option = NextArgument(at);
  }
  if (option == nullptr) return 0;

  const auto values = option->get_name(true) == "NAME" ? list_names() : Choices(*option);
  for (const std::string& value : values) offer(prefix + value);
  return values.empty() && option->get_name(true) != "NAME" ? 1 : 0;
}

}  // namespace gpumemd::cli
