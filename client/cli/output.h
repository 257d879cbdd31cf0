// What gpumemctl prints with.

#pragma once

#include <chrono>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "gpumemd/info.h"

namespace gpumemd::cli {

using Json = nlohmann::ordered_json;
using Rows = std::vector<std::vector<std::string>>;

void PrintLine(const std::string& line);
void PrintJson(const Json& value);
// Aligns the columns. Control characters in a cell are escaped, so that a name stays text.
void PrintTable(const Rows& rows);

Json ToJson(const BundleInfo& info);

// "1.23 GB/s".
std::string FormatRate(std::uint64_t bytes, std::chrono::duration<double> time);

// A line on standard error while a transfer runs, if that is a terminal.
class ProgressBar {
 public:
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ProgressBar() = default;
  ~ProgressBar();

  void Show(std::uint64_t done, std::uint64_t total);
  std::chrono::duration<double> elapsed() const {
    return std::chrono::steady_clock::now() - start_;
  }

 private:
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool shown_ = false;
};

}  // namespace gpumemd::cli
