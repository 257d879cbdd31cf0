// Output for people. Names come from anyone, so all of it passes through Printable.

#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gpumemd::cli {

using Rows = std::vector<std::vector<std::string>>;

// Escapes what a terminal would obey, what reorders or breaks a line, and what is not UTF-8.
std::string Printable(std::string_view text);

// Lines with aligned columns.
std::vector<std::string> FormatTable(const Rows& rows);

void PrintLine(std::string_view line);
void PrintTable(const Rows& rows);

// "1.23 GB/s".
std::string FormatRate(std::uint64_t bytes, std::chrono::duration<double> time);

// A line on standard error while a transfer runs, if that is a terminal.
class ProgressBar {
 public:
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ProgressBar() = default;
  ~ProgressBar() { Erase(); }

  void Show(std::uint64_t done, std::uint64_t total);
  // Erases the line, and returns the rate at which `bytes` moved since construction.
  std::string Finish(std::uint64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  void Erase();

  const Clock::time_point start_ = Clock::now();
  Clock::time_point next_ = {};  // Zero while nothing is shown.
};

}  // namespace gpumemd::cli
