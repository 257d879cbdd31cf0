// Output for people. Names come from anyone, so all of it passes through Printable.

#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gpumemd::cli {

using Lines = std::vector<std::string>;
using Rows = std::vector<std::vector<std::string>>;

// Escapes what a terminal would obey, what reorders or breaks a line, and what is not UTF-8.
std::string Printable(std::string_view text);

// Lines with aligned columns.
Lines FormatTable(const Rows& rows);

void PrintLine(std::string_view line);
void PrintTable(const Rows& rows);
// These must be printable already.
void PrintLines(const Lines& lines);

// "1.23 GB/s".
std::string FormatRate(std::uint64_t bytes, std::chrono::duration<double> time);

}  // namespace gpumemd::cli
