#include "server/config/config_file.h"

#include <toml++/toml.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <fstream>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/spelling.h"
#include "common/status.h"
#include "server/config/models.h"

namespace gpumemd::server {
namespace {

using Flags = std::map<std::string, CLI::Option*>;

// By name, without the dashes. --help and its like are no settings.
Flags SettingsOf(CLI::App& app) {
  Flags flags;
  for (CLI::Option* flag : app.get_options()) {
    if (flag->get_configurable()) flags[flag->get_single_name()] = flag;
  }
  return flags;
}

void Apply(CLI::Option& flag, const std::vector<std::string>& values, const std::string& source) {
  if (flag.count() > 0 || values.empty()) return;
  try {
    flag.add_result(values)->run_callback();
  } catch (const CLI::ParseError& error) {
    throw CLI::ValidationError(source, error.what());
  }
}

std::string ReadText(const std::string& path) {
  std::ifstream file(path);
  std::string text;
  std::getline(file, text, '\0');
  if (!file.is_open() || file.bad()) {
    throw CLI::FileError(MessageOf(SystemError("cannot read " + path)));
  }
  return text;
}

// CLI11 has a reader of its own, which misreads arrays of several lines and strings with a "#".
toml::table ParseSettings(const std::string& text, const std::string& path) {
  if (const auto models = ParseModels(text, path, {}); !models.ok()) {
    throw CLI::ValidationError(MessageOf(models.status()));
  }
  toml::table settings = toml::parse(text);
  settings.erase("model");
  return settings;
}

// As it would be written on the command line.
std::string ToText(const toml::node& value, const std::string& source) {
  if (const auto* text = value.as_string()) return text->get();
  if (const auto* truth = value.as_boolean()) return truth->get() ? "true" : "false";
  if (const auto* number = value.as_integer()) {
    const bool is_mode = number->flags() == toml::value_flags::format_as_octal;
    return is_mode ? fmt::format("{:o}", number->get()) : std::to_string(number->get());
  }
  throw CLI::ValidationError(source, "a value must be a string, a whole number, true or false");
}

std::vector<std::string> ToTexts(const toml::node& value, const std::string& source) {
  if (!value.is_array()) return {ToText(value, source)};
  std::vector<std::string> texts;
  for (const toml::node& item : *value.as_array()) texts.push_back(ToText(item, source));
  return texts;
}

}  // namespace

std::vector<std::string> ApplyEnvironment(CLI::App& app) {
  Flags variables;
  for (const auto& [name, flag] : SettingsOf(app)) {
    variables["GPUMEMD_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}))] = flag;
  }
  std::vector<std::string> warnings;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    const auto& [name, value] = parts;
    if (!name.starts_with("GPUMEMD_") || value.empty()) continue;
    if (const auto found = variables.find(name); found != variables.end()) {
      std::vector<std::string> values = {value};
      if (found->second->get_items_expected_max() > 1) {
        values = absl::StrSplit(value, ',', absl::SkipWhitespace());
        for (std::string& item : values) absl::StripAsciiWhitespace(&item);
      }
      Apply(*found->second, values, name);
    } else if (const std::string meant = LikelyMeant(name, KeysOf(variables)); !meant.empty()) {
      warnings.push_back(fmt::format("ignoring {}; did you mean {}?", name, meant));
    }
  }
  return warnings;
}

std::string ApplyConfigFile(CLI::App& app, const std::string& path) {
  std::string text = ReadText(path);
  Flags flags = SettingsOf(app);
  flags.erase("config");
  std::set<std::string> seen;
  for (const auto& [key, value] : ParseSettings(text, path)) {
    const std::string source = fmt::format("{}:{}", path, key.source().begin.line);
    const std::string name = absl::StrReplaceAll(std::string(key.str()), {{"_", "-"}});
    if (!flags.contains(name)) throw CLI::ValidationError(source, UnknownKey(key, KeysOf(flags)));
    if (!seen.insert(name).second) throw CLI::ValidationError(source, name + " is set twice");
    Apply(*flags[name], ToTexts(value, source), source);
  }
  return text;
}

}  // namespace gpumemd::server
