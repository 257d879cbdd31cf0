#include "common/cli/documents.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "common/cli/command.h"

namespace gpumemd::cli {
namespace {

Parameter Describe(const CLI::Option& option, const Manual& manual) {
  using Kind = Parameter::Kind;
  Parameter parameter{.help = option.get_description(),
                      .variable = option.get_envname(),
                      .required = option.get_required()};
  for (const std::string& name : option.get_snames()) parameter.flags.push_back("-" + name);
  for (const std::string& name : option.get_lnames()) parameter.flags.push_back("--" + name);
  if (option.get_items_expected_max() == 0) return parameter;

  // CLI11 appends what its checks say of themselves: "TEXT:{auto,cpu}".
  const std::string type = option.get_type_name();
  const std::size_t members = type.find(":{");
  const std::string name =
      type.starts_with("HOST:PORT") ? "HOST:PORT" : type.substr(0, type.find(':'));
  parameter.value = parameter.flags.empty() ? option.get_name(true) : name;
  if (members != std::string::npos) {
    parameter.kind = Kind::kChoice;
    parameter.value = type.substr(members + 2, type.find('}', members) - members - 2);
    parameter.choices = parameter.value;
    std::ranges::replace(parameter.value, ',', '|');
    std::ranges::replace(parameter.choices, ',', ' ');
  } else if (const auto listing = manual.listings.find(parameter.value);
             listing != manual.listings.end()) {
    parameter.kind = Kind::kListed;
    parameter.choices = listing->second;
  } else if (parameter.value == "FILE" || parameter.value == "PATH" ||
             parameter.value == "SOURCE") {
    parameter.kind = Kind::kFile;
  } else {
    parameter.kind = parameter.value.starts_with("DIR") ? Kind::kFolder : Kind::kText;
  }
  return parameter;
}

Command Describe(const CLI::App& app, const Manual& manual) {
  Command command{
      .name = app.get_name(), .help = app.get_description(), .details = app.get_footer()};
  for (const CLI::Option* option : app.get_options()) {
    const bool inherited = app.get_parent() != nullptr && option == app.get_help_ptr();
    if (inherited || option->get_group().empty()) continue;  // An empty group hides it.
    (option->nonpositional() ? command.options : command.arguments)
        .push_back(Describe(*option, manual));
  }
  for (const CLI::App* child : app.get_subcommands({})) {
    if (child->get_group().empty()) continue;
    Command described = Describe(*child, manual);
    if (described.name.empty()) {  // An option group.
      std::ranges::move(described.options, std::back_inserter(command.options));
    } else {
      command.commands.push_back(std::move(described));
    }
  }
  return command;
}

}  // namespace

std::string Generate(const CLI::App& app, const Manual& manual, std::string_view kind) {
  const Command program = Describe(app, manual);
  if (kind == "bash") return BashCompletion(program);
  if (kind == "zsh") return ZshCompletion(program);
  return kind == "fish" ? FishCompletion(program) : ManPage(program, manual);
}

void AddGenerateFlag(CLI::App& app, Manual manual) {
  const auto print = [&app, manual = std::move(manual)](const std::string& kind) {
    std::cout << Generate(app, manual, kind);
    throw CLI::Success();
  };
  app.add_option_function<std::string>("--generate", print,
                                       "Print the man page, or the completions for a shell")
      ->check(CLI::IsMember({"man", "bash", "zsh", "fish"}))
      ->configurable(false);
}

}  // namespace gpumemd::cli
