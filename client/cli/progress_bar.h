#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace gpumemd::cli {

// A line on standard error while a transfer runs, if that is a terminal.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Erase(); }

  void Show(std::uint64_t done, std::uint64_t total);
  // Erases the line, and returns " at 1.23 GB/s" for `bytes` moved since construction; or nothing
  // if they are too few to have a rate.
  std::string Finish(std::uint64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  void Erase();

  const Clock::time_point start_ = Clock::now();
  Clock::time_point next_ = {};  // Zero while nothing is shown.
};

}  // namespace gpumemd::cli
