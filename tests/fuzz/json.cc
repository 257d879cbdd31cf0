// JsonReader agrees with nlohmann's parser on what is JSON, and on strings and whole numbers.

#include <nlohmann/json.hpp>

#include "common/format/json_reader.h"
#include "tests/fuzz/files.h"

namespace gpumemd::format {

void Fuzz(std::string_view input) {
  JsonReader reader(input);
  const absl::Status skipped = reader.SkipValue();
  const bool accepted = Accepted(skipped) && Accepted(reader.ExpectEnd());

  // The reference stops at a null byte, skips a byte order mark, and has no limit on depth.
  if (input.find('\0') != std::string_view::npos || input.starts_with('\xEF') ||
      MessageOf(skipped).find("nested more than") != std::string::npos) {
    Require(!accepted);
    return;
  }
  nlohmann::json value;
  try {
    value = nlohmann::json::parse(input);
  } catch (const nlohmann::json::out_of_range&) {
    return;  // It also refuses numbers beyond a double.
  } catch (const nlohmann::json::parse_error&) {
    Require(!accepted);
    return;
  }
  Require(accepted);
  const auto text = JsonReader(input).ReadString();
  Require(value.is_string() ? text.value() == value.get<std::string>() : !text.ok());
  const auto number = JsonReader(input).ReadUnsigned();
  Require(value.is_number_unsigned() ? number.value() == value.get<std::uint64_t>() : !number.ok());
}

}  // namespace gpumemd::format

FUZZ_TARGET(gpumemd::format::Fuzz)
