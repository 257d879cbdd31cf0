// Listed values are names that anyone may have chosen, so no script here lets a shell expand one.

#include <fmt/core.h>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/cli/command.h"

namespace gpumemd::cli {
namespace {

using Kind = Parameter::Kind;

// One word, in all three shells, unless it holds a backslash that fish would read.
std::string Word(const std::string& text) {
  return '\'' + absl::StrReplaceAll(text, {{"'", "'\\''"}, {"\n", " "}}) + '\'';
}

// Help without its defaults and asides, as a menu has little room.
std::string Summary(const std::string& help) { return help.substr(0, help.find(" (")); }

std::string CommandNames(const Command& program) {
  return absl::StrJoin(program.commands, " ",
                       [](std::string* out, const Command& command) { *out += command.name; });
}

std::string Flags(const std::vector<Parameter>& options, bool only_with_value = false) {
  std::vector<std::string> flags;
  for (const Parameter& option : options) {
    if (only_with_value && option.kind == Kind::kFlag) continue;
    flags.insert(flags.end(), option.flags.begin(), option.flags.end());
  }
  return absl::StrJoin(flags, " ");
}

constexpr std::string_view kBash = R"bash(# bash completion for @PROGRAM@

# Says what belongs in a place: after an option, as an argument by number, or after a dash.
_@PROGRAM@_expect() {
  case $1:$2 in
@CASES@    *) return 1 ;;
  esac
}

_@PROGRAM@() {
  local current=${COMP_WORDS[COMP_CWORD]} command='' option='' position=0 kind='' values='' i word
  for ((i = 1; i < COMP_CWORD; i++)); do
    word=${COMP_WORDS[i]}
    if [[ $word == [=:] || ${COMP_WORDS[i - 1]} == : ]]; then
      continue # bash splits words at these.
    elif [[ $option ]]; then
      option=''
    elif [[ $word == -* ]]; then
      _@PROGRAM@_expect "$command" "$word" && option=$word
    elif [[ $command ]]; then
      ((position += 1))
    else
      command=$word
    fi
  done
  [[ $current == = ]] && current=''
  [[ -z $option && $current == -* ]] && option=-
  _@PROGRAM@_expect "$command" "${option:-$position}" || return 0

  COMPREPLY=()
  case $kind in
    words) mapfile -t COMPREPLY < <(compgen -W "$values" -- "$current") ;;
    files) compopt -o default ;;
    folders) compopt -o dirnames ;;
    listed)
      while IFS= read -r word; do
        printf -v word %q "$word"
        [[ $word == "$current"* ]] && COMPREPLY+=("$word")
      done < <(read -ra values <<<"$values" && "$1" "${values[@]}" 2>/dev/null)
      ;;
  esac
  return 0
}

complete -F _@PROGRAM@ @PROGRAM@
)bash";

std::string BashCase(const std::string& pattern, Kind kind, const std::string& values) {
  const char* name = kind == Kind::kChoice   ? "words"
                     : kind == Kind::kListed ? "listed"
                     : kind == Kind::kFile   ? "files"
                     : kind == Kind::kFolder ? "folders"
                                             : "text";
  return fmt::format("    {}) kind={} values={} ;;\n", pattern, name, Word(values));
}

std::string BashCases(const Command& command, const std::string& pattern) {
  std::string cases;
  for (const Parameter& option : command.options) {
    if (option.kind == Kind::kFlag) continue;
    cases += BashCase(pattern + ':' + absl::StrJoin(option.flags, " | " + pattern + ':'),
                      option.kind, option.choices);
  }
  for (std::size_t i = 0; const Parameter& argument : command.arguments) {
    cases += BashCase(fmt::format("{}:{}", pattern, i++), argument.kind, argument.choices);
  }
  return cases;
}

std::string ZshText(const std::string& text) {
  return absl::StrReplaceAll(
      text, {{"\\", "\\\\"}, {"[", "\\["}, {"]", "\\]"}, {":", "\\:"}, {"$", "\\$"}, {"`", "\\`"}});
}

std::string ZshValue(const Command& program, const Parameter& parameter) {
  if (parameter.kind == Kind::kFlag) return "";
  const std::string start = ':' + ZshText(parameter.value) + ':';
  if (parameter.kind == Kind::kFile) return start + "_files";
  if (parameter.kind == Kind::kFolder) return start + "_files -/";
  if (parameter.kind == Kind::kChoice) return start + '(' + parameter.choices + ')';
  if (parameter.kind == Kind::kText) return start + ' ';
  return fmt::format("{}{{_{}_listed {}}}", start, program.name, parameter.choices);
}

std::string ZshSpecifications(const Command& program, const Command& command) {
  std::string words;
  for (const Parameter& option : command.options) {
    for (const std::string& flag : option.flags) {
      const char* joint = option.kind == Kind::kFlag ? "" : flag.starts_with("--") ? "=" : "+";
      words += " \\\n      " +
               Word(fmt::format("*{}{}[{}]{}", flag, joint, ZshText(Summary(option.help)),
                                ZshValue(program, option)));
    }
  }
  for (const Parameter& argument : command.arguments) {
    words += " \\\n      " + Word((argument.required ? "" : ":") + ZshValue(program, argument));
  }
  return words;
}

constexpr std::string_view kZsh = R"zsh(#compdef @PROGRAM@

_@PROGRAM@_listed() {
  local -a values=(${(f)"$(@PROGRAM@ "$@" 2>/dev/null)"})
  compadd -a values
}

_@PROGRAM@() {
  local context state state_descr line
  local -A opt_args
  local -a options_=(@OPTIONS@)
  local -a commands_=(@COMMANDS@)
  if ((!$#commands_)); then
    _arguments -S $options_
    return
  fi
  _arguments -S $options_ ':command:{_describe command commands_}' '*:: :->command' && return
  [[ $state == command ]] || return
  case $words[1] in
@CASES@  esac
}

if [[ $funcstack[1] == _@PROGRAM@ ]]; then
  _@PROGRAM@ "$@"
else
  compdef _@PROGRAM@ @PROGRAM@
fi
)zsh";

constexpr std::string_view kFish = R"fish(# fish completion for @PROGRAM@

# Whether the command so far is the first argument, and has as many arguments as the second, if any.
function __@PROGRAM@_at
    set -l words
    set -l is_value true
    for word in (commandline -opc)
        if $is_value
            set is_value false
        else if contains -- $word @VALUED@
            set is_value true
        else if not string match -q -- '-*' $word
            set -a words $word
        end
    end
    test "$words[1]" = "$argv[1]"; or return
    not set -q argv[2]; or test (count $words[2..]) = $argv[2]
end

complete -c @PROGRAM@ -f
)fish";

std::string FishValue(const Command& program, const Parameter& parameter) {
  if (parameter.kind == Kind::kFile) return " -F";
  if (parameter.kind == Kind::kFolder) return " -f -a '(__fish_complete_directories)'";
  if (parameter.kind == Kind::kChoice) return " -f -a " + Word(parameter.choices);
  if (parameter.kind != Kind::kListed) return " -f";
  return fmt::format(" -f -a '({} {} 2>/dev/null)'", program.name, parameter.choices);
}

std::string FishLines(const Command& program, const Command& command) {
  const std::string start = "complete -c " + program.name;
  const std::string at = fmt::format(" -n '__{}_at {}", program.name, command.name);
  std::string lines;
  for (const Parameter& option : command.options) {
    lines += &command == &program ? start : start + at + '\'';
    for (const std::string& flag : option.flags) {
      lines += flag.starts_with("--") ? " -l " + flag.substr(2) : " -s " + flag.substr(1);
    }
    if (option.kind != Kind::kFlag) lines += " -r" + FishValue(program, option);
    lines += " -d " + Word(Summary(option.help)) + '\n';
  }
  for (std::size_t i = 0; const Parameter& argument : command.arguments) {
    lines += fmt::format("{}{} {}'{}\n", start, at, i++, FishValue(program, argument));
  }
  return lines;
}

}  // namespace

std::string BashCompletion(const Command& program) {
  const std::string flags = Flags(program.options);
  std::string cases = BashCase(":0", Kind::kChoice, CommandNames(program));
  for (const Command& command : program.commands) {
    cases += BashCases(command, command.name);
    cases += BashCase(command.name + ":-", Kind::kChoice, Flags(command.options) + ' ' + flags);
  }
  cases += BashCases(program, "*") + BashCase("*:-", Kind::kChoice, flags);
  return absl::StrReplaceAll(std::string(kBash), {{"@PROGRAM@", program.name}, {"@CASES@", cases}});
}

std::string ZshCompletion(const Command& program) {
  std::string commands;
  std::string cases;
  for (const Command& command : program.commands) {
    commands += "\n      " + Word(command.name + ':' + Summary(command.help));
    cases += fmt::format("    {}) _arguments -S $options_{} ;;\n", command.name,
                         ZshSpecifications(program, command));
  }
  return absl::StrReplaceAll(std::string(kZsh), {{"@PROGRAM@", program.name},
                                                 {"@OPTIONS@", ZshSpecifications(program, program)},
                                                 {"@COMMANDS@", commands},
                                                 {"@CASES@", cases}});
}

std::string FishCompletion(const Command& program) {
  std::string valued = Flags(program.options, true);
  std::string lines = FishLines(program, program);
  for (const Command& command : program.commands) {
    if (const std::string flags = Flags(command.options, true); !flags.empty()) {
      valued += ' ' + flags;
    }
    lines += fmt::format("complete -c {0} -n '__{0}_at \"\"' -a {1} -d {2}\n", program.name,
                         command.name, Word(Summary(command.help)));
    lines += FishLines(program, command);
  }
  return absl::StrReplaceAll(std::string(kFish),
                             {{"@PROGRAM@", program.name}, {"@VALUED@", valued}}) +
         lines;
}

}  // namespace gpumemd::cli
