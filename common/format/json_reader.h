#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "common/base/status.h"

namespace gpumemd::format {

// Reads JSON from front to back, as the caller expects it to be, and keeps nothing. A header may be
// 100 MB of hostile text. Of that, nlohmann's SAX parser makes gigabytes of error message, and
// simdjson an index larger than the text; neither reads the NaN of a config.json.
// Errors are kBadFile, and give the position.
class JsonReader {
 public:
  // Python's json module also writes NaN, Infinity and -Infinity.
  enum class Dialect : std::uint8_t { kStrict, kPython };

  explicit JsonReader(std::string_view text, Dialect dialect = Dialect::kStrict)
      : text_(text), dialect_(dialect) {}

  // The callbacks read or skip one value each time.
  Status ReadObject(const std::function<Status(std::string key)>& member);
  Status ReadArray(const std::function<Status()>& element);
  // Always UTF-8.
  StatusOr<std::string> ReadString();
  StatusOr<std::uint64_t> ReadUnsigned();
  // Whether the next value begins with `first`.
  bool NextIs(char first) {
    SkipSpace();
    return text_.substr(position_).starts_with(first);
  }
  // Whether the next value was null.
  bool SkipNull() { return Take("null"); }
  Status SkipValue();
  Status ExpectEnd();

 private:
  Status ReadList(char open, char close, const std::function<Status()>& item);
  Status ReadEscape(std::string& out);
  StatusOr<char32_t> ReadCodeUnit();
  // Empty if no number is next.
  std::string_view TakeNumber();
  bool TakeDigits();
  bool TakeOneOf(std::string_view characters);
  // Take skips white space first; the others that take do not.
  bool Take(std::string_view token);
  void SkipSpace();
  Status Expected(std::string_view what) const;

  std::string_view text_;
  Dialect dialect_;
  std::size_t position_ = 0;
  int depth_ = 0;
};

// `text` as a JSON string.
std::string JsonString(std::string_view text);

}  // namespace gpumemd::format
