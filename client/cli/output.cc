#include "client/cli/output.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "common/size.h"

namespace gpumemd::cli {
namespace {

std::string Printable(const std::string& text) {
  std::string printable;
  for (const char c : text) {
    printable += absl::ascii_iscntrl(c) ? fmt::format("\\x{:02x}", int{c}) : std::string(1, c);
  }
  return printable;
}

std::size_t Width(const std::string& text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
}

}  // namespace

void PrintLine(const std::string& line) { std::cout << line << '\n'; }

void PrintJson(const Json& value) {
  PrintLine(value.dump(2, ' ', false, Json::error_handler_t::replace));
}

void PrintTable(const Rows& rows) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], Width(Printable(row[i])));
    }
  }
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string cell = Printable(row[i]);
      line += cell + std::string(widths[i] - Width(cell) + 2, ' ');
    }
    absl::StripTrailingAsciiWhitespace(&line);
    PrintLine(line);
  }
}

Json ToJson(const BundleInfo& info) {
  const auto published = std::chrono::floor<std::chrono::milliseconds>(info.published);
  return {{"name", info.name},
          {"version", info.version},
          {"tensor_count", info.tensor_count},
          {"resident_bytes", info.resident_bytes},
          {"published_unix_ms", published.time_since_epoch().count()}};
}

std::string FormatRate(std::uint64_t bytes, std::chrono::duration<double> time) {
  return fmt::format("{:.2f} GB/s", static_cast<double>(bytes) / time.count() / 1e9);
}

ProgressBar::~ProgressBar() {
  if (shown_) std::cerr << "\r\x1b[K";
}

void ProgressBar::Show(std::uint64_t done, std::uint64_t total) {
  if (total == 0 || ::isatty(STDERR_FILENO) == 0) return;
  constexpr std::uint64_t kWidth = 24;
  std::cerr << fmt::format("\r[{:<{}}] {:3}%  {} of {}  {}\x1b[K",
                           std::string(done * kWidth / total, '#'), kWidth, done * 100 / total,
                           FormatSize(done), FormatSize(total), FormatRate(done, elapsed()));
  shown_ = true;
}

}  // namespace gpumemd::cli
