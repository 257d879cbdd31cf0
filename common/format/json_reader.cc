#include "common/format/json_reader.h"

#include <charconv>

#include "common/base/status.h"

namespace gpumemd::format {
namespace {

constexpr int kMaxNesting = 128;

void AppendUtf8(char32_t code, std::string& out) {
  if (code < 0x80) {
    out += static_cast<char>(code);
    return;
  }
  int following = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>((0xFF80U >> following) | (code >> (6 * following)));
  while (following-- > 0) out += static_cast<char>(0x80U | ((code >> (6 * following)) & 0x3FU));
}

}  // namespace

Status JsonReader::ReadObject(const std::function<Status(std::string)>& member) {
  return ReadList('{', '}', [&]() -> Status {
    ASSIGN_OR_RETURN(std::string key, ReadString());
    return Take(":") ? member(std::move(key)) : Expected("':'");
  });
}

Status JsonReader::ReadArray(const std::function<Status()>& element) {
  return ReadList('[', ']', element);
}

Status JsonReader::ReadList(char open, char close, const std::function<Status()>& item) {
  if (!Take({&open, 1})) return Expected(open == '{' ? "an object" : "an array");
  if (++depth_ > kMaxNesting) {
    return Error(Reason::kBadFile, "the JSON is nested more than {} deep", kMaxNesting);
  }
  if (!Take({&close, 1})) {
    do {
      RETURN_IF_ERROR(item());
    } while (Take(","));
    if (!Take({&close, 1})) return Expected(Format("',' or '{}'", close));
  }
  --depth_;
  return OkStatus();
}

StatusOr<std::string> JsonReader::ReadString() {
  if (!Take("\"")) return Expected("a string");
  std::string value;
  while (position_ < text_.size() && static_cast<unsigned char>(text_[position_]) >= ' ') {
    const char next = text_[position_++];
    if (next == '"') {
      const Status utf8 = ExpectUtf8("a string", value);
      if (!utf8.ok()) return MakeError(Reason::kBadFile, MessageOf(utf8));
      return value;
    }
    if (next == '\\') {
      RETURN_IF_ERROR(ReadEscape(value));
    } else {
      value += next;
    }
  }
  return Expected("the end of a string");
}

Status JsonReader::ReadEscape(std::string& out) {
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  if (TakeOneOf(kLetters)) {
    out += kMeanings[kLetters.find(text_[position_ - 1])];
    return OkStatus();
  }
  ASSIGN_OR_RETURN(char32_t code, ReadCodeUnit());
  // A surrogate that stays alone fails the string's check for UTF-8.
  if (code >= 0xD800 && code < 0xDC00 && TakeOneOf("\\")) {
    ASSIGN_OR_RETURN(const char32_t low, ReadCodeUnit());
    if (low < 0xDC00 || low >= 0xE000) return Expected("the end of a surrogate pair");
    code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
  }
  AppendUtf8(code, out);
  return OkStatus();
}

StatusOr<char32_t> JsonReader::ReadCodeUnit() {
  if (!TakeOneOf("u")) return Expected("an escape");
  const std::string_view digits = text_.substr(position_, 4);
  std::uint16_t unit = 0;
  if (std::from_chars(digits.begin(), digits.end(), unit, 16).ptr - digits.begin() != 4) {
    return Expected("four hexadecimal digits");
  }
  position_ += digits.size();
  return unit;
}

StatusOr<std::uint64_t> JsonReader::ReadUnsigned() {
  SkipSpace();
  const std::string_view number = TakeNumber();
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(number.begin(), number.end(), value);
  if (error == std::errc() && end == number.end()) return value;
  position_ -= number.size();
  return Expected("a whole number from 0 to 2^64 - 1");
}

Status JsonReader::SkipValue() {
  SkipSpace();
  const std::string_view rest = text_.substr(position_);
  if (rest.starts_with('{')) return ReadObject([this](const std::string&) { return SkipValue(); });
  if (rest.starts_with('[')) return ReadArray([this] { return SkipValue(); });
  if (rest.starts_with('"')) return ReadString().status();
  if (!TakeNumber().empty() || SkipNull() || Take("true") || Take("false")) return OkStatus();
  if (dialect_ == Dialect::kPython && (Take("NaN") || Take("Infinity") || Take("-Infinity"))) {
    return OkStatus();
  }
  return Expected("a value");
}

Status JsonReader::ExpectEnd() {
  SkipSpace();
  return position_ == text_.size() ? OkStatus() : Expected("nothing more");
}

std::string_view JsonReader::TakeNumber() {
  const std::size_t start = position_;
  TakeOneOf("-");
  bool valid = TakeOneOf("0") || TakeDigits();
  if (valid && TakeOneOf(".")) valid = TakeDigits();
  if (valid && TakeOneOf("eE")) {
    TakeOneOf("+-");
    valid = TakeDigits();
  }
  if (!valid) position_ = start;
  return text_.substr(start, position_ - start);
}

bool JsonReader::TakeDigits() {
  const std::size_t start = position_;
  while (position_ < text_.size() && text_[position_] >= '0' && text_[position_] <= '9') {
    ++position_;
  }
  return position_ > start;
}

bool JsonReader::TakeOneOf(std::string_view characters) {
  if (position_ == text_.size() || characters.find(text_[position_]) == std::string_view::npos) {
    return false;
  }
  ++position_;
  return true;
}

bool JsonReader::Take(std::string_view token) {
  SkipSpace();
  if (!text_.substr(position_).starts_with(token)) return false;
  position_ += token.size();
  return true;
}

void JsonReader::SkipSpace() {
  const auto is_space = [](char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; };
  while (position_ < text_.size() && is_space(text_[position_])) ++position_;
}

Status JsonReader::Expected(std::string_view what) const {
  return Error(Reason::kBadFile, "expected {} at byte {} of the JSON, found {}", what, position_,
               position_ == text_.size() ? "its end" : Quote(text_.substr(position_, 24)));
}

std::string JsonString(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    if (static_cast<unsigned char>(c) < ' ') {
      quoted += "\\u00" + Hex(c);
    } else {
      quoted += c;
    }
  }
  return quoted + '"';
}

}  // namespace gpumemd::format
