#include "common/base/strings.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

namespace gpumemd {

std::string FormatTexts(std::string_view format, std::initializer_list<std::string> texts) {
  std::string result;
  for (const std::string& text : texts) {
    const std::size_t at = format.find("{}");
    result.append(format.substr(0, at)) += text;
    format.remove_prefix(at + 2);
  }
  return result.append(format);
}

std::vector<std::string_view> Split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    parts.push_back(text.substr(0, end));
  }
  return parts;
}

std::pair<std::string_view, std::string_view> SplitWord(std::string_view text) {
  const std::size_t space = std::min(text.find(' '), text.size());
  return {text.substr(0, space), text.substr(std::min(space + 1, text.size()))};
}

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\n\v\f\r";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string ToLower(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
  }
  return lower;
}

std::string Hex(char byte) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  return {kDigits[byte >> 4 & 0xF], kDigits[byte & 0xF]};
}

std::optional<std::uint64_t> ParseNumber(std::string_view text) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

bool IsUrl(std::string_view text) {
  const std::size_t end = text.find("://");
  return end != 0 && end != std::string_view::npos &&
         ToLower(text.substr(0, end)).find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789") ==
             std::string::npos;
}

bool IsUtf8(std::string_view text) {
  constexpr std::array<char32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};  // By length.
  for (std::size_t i = 0; i < text.size();) {
    const auto lead = static_cast<unsigned char>(text[i++]);
    const int length = std::countl_one(lead);
    if (length == 0) continue;
    if (length == 1 || length > 4) return false;
    char32_t code = lead & (0x7FU >> length);
    for (int n = 1; n < length; ++n, ++i) {
      if (i == text.size() || (text[i] & 0xC0) != 0x80) return false;
      code = (code << 6) | (text[i] & 0x3F);
    }
    if (code < kSmallest.at(length) || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      return false;
    }
  }
  return true;
}

std::string Quote(std::string_view text) {
  constexpr std::string_view kSpecial = "\n\r\t\"\\";
  constexpr std::string_view kLetters = "nrt\"\\";
  std::size_t size = std::min<std::size_t>(text.size(), 200);
  // Never cut inside a UTF-8 sequence: messages travel in protobuf strings.
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;
  const bool is_utf8 = IsUtf8(text);
  std::string quoted = "\"";
  for (const char c : text.substr(0, size)) {
    if (const std::size_t special = kSpecial.find(c); special != std::string_view::npos) {
      quoted += {'\\', kLetters[special]};
    } else if ((c & 0x80) != 0 ? is_utf8 : c >= ' ' && c != '\x7F') {
      quoted += c;
    } else {
      quoted += "\\x" + Hex(c);
    }
  }
  return quoted + (size < text.size() ? "...\"" : "\"");
}

}  // namespace gpumemd
