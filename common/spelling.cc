#include "common/spelling.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/status.h"

namespace gpumemd {
namespace {

std::size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == b[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string LikelyMeant(std::string_view name, std::span<const std::string> known) {
  const auto distance = [name](const std::string& other) { return EditDistance(name, other); };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  return nearest != known.end() && distance(*nearest) <= 2 ? *nearest : "";
}

std::string UnknownKey(std::string_view key, std::span<const std::string> known) {
  if (const std::string meant = LikelyMeant(key, known); !meant.empty()) {
    return fmt::format("unknown key {}; did you mean {}?", Quote(key), Quote(meant));
  }
  return fmt::format("unknown key {}; the keys are {}", Quote(key), absl::StrJoin(known, ", "));
}

}  // namespace gpumemd
