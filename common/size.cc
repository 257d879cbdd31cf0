#include "common/size.h"

#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "absl/strings/ascii.h"
#include "common/status.h"

namespace gpumemd {
namespace {

std::optional<double> UnitSize(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const std::size_t power = std::string_view("kmgt").find(unit.front());
  if (power == std::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000, power + 1);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024, power + 1);
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::uint64_t> ParseSize(std::string_view text) {
  std::string lower = absl::AsciiStrToLower(std::string(text));
  absl::StripAsciiWhitespace(&lower);
  double number = 0;
  const auto [rest, error] =
      std::from_chars(lower.data(), lower.data() + lower.size(), number, std::chars_format::fixed);
  const auto unit = UnitSize(std::string(absl::StripLeadingAsciiWhitespace(rest)));
  if (error != std::errc() || !unit || !std::isfinite(number) || number < 0 ||
      (*unit == 1 && number != std::floor(number))) {
    return Error(Reason::kInvalidArgument, "{} is not a size; write 4096, 512MiB, 2G or 1.5GB",
                 Quote(text));
  }
  // Up to here a double holds every integer.
  if (number * *unit > 0x1p53) {
    return Error(Reason::kInvalidArgument, "the size {} is too large", Quote(text));
  }
  return std::llround(number * *unit);
}

std::string FormatSize(std::uint64_t bytes) {
  if (bytes < kKiB) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes) / kKiB;
  std::size_t unit = 0;
  for (; value >= kKiB; ++unit) value /= kKiB;
  return fmt::format("{:.{}f} {}", value, value == std::floor(value) ? 0 : 2, kUnits.at(unit));
}

}  // namespace gpumemd
