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

// "2026-01-31 23:59:00", in the local time zone.
std::string FormatTime(std::chrono::system_clock::time_point time);

// "1798_7707_4612_3456" on a terminal, and only the digits where a program may read them.
std::string FormatVersion(std::uint64_t version);

// "1.23 GB/s".
std::string FormatRate(std::uint64_t bytes, std::chrono::duration<double> time);

}  // namespace gpumemd::cli
