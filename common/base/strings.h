// What fmt and Abseil would do, for the code that must build without them.

#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace gpumemd {

// Text with one "{}" for each argument, which the compiler checks. Other braces are plain text.
template <typename... Args>
struct FormatString {
  // NOLINTNEXTLINE(google-explicit-constructor): it stands for a literal.
  consteval FormatString(const char* literal) : text(literal) {
    std::size_t count = 0;
    for (auto at = text.find("{}"); at != std::string_view::npos; at = text.find("{}", at + 2)) {
      ++count;
    }
    if (count != sizeof...(Args)) throw "the format needs one {} for each argument";
  }

  std::string_view text;
};

template <typename T>
std::string ToText(const T& value) {
  if constexpr (std::same_as<T, char>) {
    return {value};
  } else if constexpr (std::integral<T>) {
    return std::to_string(value);
  } else {
    return std::string(value);
  }
}

std::string FormatTexts(std::string_view format, std::initializer_list<std::string> texts);

// Takes integers, characters and strings.
template <typename... Args>
std::string Format(FormatString<std::type_identity_t<Args>...> format, const Args&... args) {
  return FormatTexts(format.text, {ToText(args)...});
}

std::string Join(const auto& values, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& value : values) text.append(std::exchange(before, separator)) += ToText(value);
  return text;
}

// Empty text gives one empty part.
std::vector<std::string_view> Split(std::string_view text, char separator);
// What comes before the first space, and what after.
std::pair<std::string_view, std::string_view> SplitWord(std::string_view text);
// Without white space at either end.
std::string_view Trim(std::string_view text);
// Changes only ASCII letters.
std::string ToLower(std::string_view text);
// Two digits.
std::string Hex(char byte);
// Decimal digits and nothing else.
std::optional<std::uint64_t> ParseNumber(std::string_view text);

// Whether it begins with a scheme and "://", and so is not meant as a path.
bool IsUrl(std::string_view text);
bool IsUtf8(std::string_view text);
// Text from outside, fit for a message: quoted, without control characters, and cut if long.
std::string Quote(std::string_view text);

}  // namespace gpumemd
