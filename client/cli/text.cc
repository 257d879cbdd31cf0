#include "client/cli/text.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cwchar>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/time/time.h"

namespace gpumemd::cli {
namespace {

// One wide cell should not push all other rows apart.
constexpr std::size_t kWidestColumn = 100;

struct Shown {
  std::string text;
  std::size_t width = 0;
};

bool ChangesDirection(wchar_t c) {
  return c == 0x061C || c == 0x200E || c == 0x200F || (c >= 0x202A && c <= 0x202E) ||
         (c >= 0x2066 && c <= 0x2069);
}

// Relies on the UTF-8 locale that main sets. Without it, all but ASCII is escaped.
Shown Show(std::string_view text) {
  Shown shown;
  while (!text.empty()) {
    std::mbstate_t state{};
    wchar_t c = 0;
    const std::size_t size = std::mbrtowc(&c, text.data(), text.size(), &state);
    const bool decoded = size > 0 && size <= text.size();
    const int width = decoded && !ChangesDirection(c) ? ::wcwidth(c) : -1;
    const std::string_view bytes = text.substr(0, decoded ? size : 1);
    if (width >= 0) {
      shown.text += bytes;
      shown.width += width;
    } else {
      for (const char byte : bytes) {
        shown.text += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
        shown.width += 4;
      }
    }
    text.remove_prefix(bytes.size());
  }
  return shown;
}

}  // namespace

std::string Printable(std::string_view text) { return Show(text).text; }

Lines FormatTable(const Rows& rows) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::size_t width = Show(row[i]).width;
      if (width <= kWidestColumn) widths[i] = std::max(widths[i], width);
    }
  }
  Lines lines;
  for (const auto& row : rows) {
    std::string& line = lines.emplace_back();
    for (std::size_t i = 0; i < row.size(); ++i) {
      const Shown cell = Show(row[i]);
      line += cell.text + std::string(widths[i] - std::min(widths[i], cell.width) + 2, ' ');
    }
    absl::StripTrailingAsciiWhitespace(&line);
  }
  return lines;
}

void PrintLine(std::string_view line) { std::cout << Printable(line) << '\n'; }

void PrintTable(const Rows& rows) { PrintLines(FormatTable(rows)); }

void PrintLines(const Lines& lines) {
  for (const std::string& line : lines) std::cout << line << '\n';
}

std::string FormatTime(std::chrono::system_clock::time_point time) {
  return absl::FormatTime("%F %T", absl::FromChrono(time), absl::LocalTimeZone());
}

std::string FormatVersion(std::uint64_t version) {
  std::string text = std::to_string(version);
  if (::isatty(STDOUT_FILENO) == 0) return text;
  for (std::size_t end = text.size(); end > 4;) text.insert(end -= 4, "_");
  return text;
}

std::string FormatRate(std::uint64_t bytes, std::chrono::duration<double> time) {
  return fmt::format("{:.2f} GB/s", static_cast<double>(bytes) / time.count() / 1e9);
}

}  // namespace gpumemd::cli
