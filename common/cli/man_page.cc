#include <fmt/core.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/cli/command.h"

namespace gpumemd::cli {
namespace {

// Text that roff prints as it is. The empty character keeps a line from being taken for a request.
std::string Plain(const std::string& text) {
  return "\\&" +
         absl::StrReplaceAll(
             text, {{"\\", "\\e"}, {"-", "\\-"}, {"`", "\\(ga"}, {"'", "\\(aq"}, {"\n", " "}});
}

std::string Bold(const std::string& text) { return "\\fB" + Plain(text) + "\\fR"; }

std::string Italic(const std::string& text) { return "\\fI" + Plain(text) + "\\fR"; }

std::string Term(const std::string& term, const std::string& meaning) {
  return fmt::format(".TP\n{}\n{}\n", term, Plain(meaning));
}

std::string Paragraphs(const std::string& text) {
  std::string roff;
  for (const std::string& line : std::vector<std::string>(absl::StrSplit(text, '\n'))) {
    const std::size_t tab = line.find('\t');
    if (tab != std::string::npos) {
      roff += Term(Bold(line.substr(0, tab)), line.substr(tab + 1));
    } else {
      roff += line.empty() ? ".PP\n" : Plain(line) + '\n';
    }
  }
  return roff;
}

std::string Usage(const Command& command) {
  std::string usage = Bold(command.name);
  if (!command.options.empty()) usage += " [" + Italic("OPTIONS") + ']';
  for (const Parameter& argument : command.arguments) {
    usage +=
        ' ' + (argument.required ? Italic(argument.value) : '[' + Italic(argument.value) + ']');
  }
  return command.commands.empty() ? usage : usage + ' ' + Italic("COMMAND");
}

std::string Parameters(const Command& command) {
  std::string roff;
  for (const Parameter& argument : command.arguments) {
    roff += Term(Italic(argument.value), argument.help);
  }
  for (const Parameter& option : command.options) {
    const std::string value = option.value.empty() ? "" : ' ' + Italic(option.value);
    const std::string variable = option.variable.empty() ? "" : " [$" + option.variable + ']';
    roff += Term(Bold(absl::StrJoin(option.flags, ", ")) + value, option.help + variable);
  }
  return roff;
}

}  // namespace

std::string ManPage(const Command& program, const Manual& manual) {
  std::string roff =
      fmt::format(".TH {} {} \"\" \"gpumemd {}\"\n.nh\n.ad l\n",
                  absl::AsciiStrToUpper(program.name), manual.section, GPUMEMD_VERSION);
  roff += fmt::format(".SH NAME\n{} \\- {}\n", program.name, Plain(program.help));
  roff += fmt::format(".SH SYNOPSIS\n{}\n.SH OPTIONS\n{}", Usage(program), Parameters(program));
  if (!program.commands.empty()) roff += ".SH COMMANDS\n";
  for (const Command& command : program.commands) {
    roff += fmt::format(".SS {}\n{}\n", Usage(command), Plain(command.help + '.'));
    if (!command.details.empty()) roff += Paragraphs(command.details);
    roff += Parameters(command);
  }
  for (const auto& [title, text] : manual.sections) {
    roff += fmt::format(".SH {}\n{}", absl::AsciiStrToUpper(title), Paragraphs(text));
  }
  return roff;
}

}  // namespace gpumemd::cli
