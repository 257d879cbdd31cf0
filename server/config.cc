#include "server/config.h"

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <fstream>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "server/rpc/spelling.h"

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

void ApplyConfigFile(CLI::App& app, const std::string& path) {
  std::ifstream file(path);
  file.peek();  // A directory opens, and fails only when read.
  if (file.fail()) throw CLI::FileError(MessageOf(SystemError("cannot read " + path)));
  Flags flags = SettingsOf(app);
  flags.erase("config");
  std::set<std::string> seen;
  for (const CLI::ConfigItem& item : CLI::ConfigTOML().from_config(file)) {
    if (!item.parents.empty()) {
      throw CLI::ValidationError(
          path, "there are no sections, and " + Quote(item.parents.front()) + " would be one");
    }
    const std::string key = absl::StrReplaceAll(item.name, {{"_", "-"}});
    const auto found = flags.find(key);
    if (found == flags.end())
      throw CLI::ValidationError(path, UnknownKey(item.name, KeysOf(flags)));
    if (!seen.insert(key).second) throw CLI::ValidationError(path, Quote(key) + " is set twice");
    std::vector<std::string> values = item.inputs;
    if (found->second->get_items_expected_max() > 1) std::erase(values, "");  // As in "[a, b,]".
    Apply(*found->second, values, path);
  }
}

}  // namespace gpumemd::server
