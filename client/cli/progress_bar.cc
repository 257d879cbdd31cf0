#include "client/cli/progress_bar.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "client/cli/text.h"
#include "common/size.h"

namespace gpumemd::cli {

void ProgressBar::Show(std::uint64_t done, std::uint64_t total) {
  const Clock::time_point now = Clock::now();
  if (total == 0 || (now < next_ && done < total) || ::isatty(STDERR_FILENO) == 0) return;
  constexpr std::uint64_t kWidth = 24;
  done = std::min(done, total);
  std::cerr << fmt::format("\r[{:<{}}] {:3}%  {} of {}  {}\x1b[K",
                           std::string(done * kWidth / total, '#'), kWidth, done * 100 / total,
                           FormatSize(done), FormatSize(total), FormatRate(done, now - start_));
  next_ = now + std::chrono::milliseconds(50);
}

std::string ProgressBar::Finish(std::uint64_t bytes) {
  Erase();
  return bytes < kMiB ? "" : " at " + FormatRate(bytes, Clock::now() - start_);
}

void ProgressBar::Erase() {
  if (next_ != Clock::time_point()) std::cerr << "\r\x1b[K";
  next_ = {};
}

}  // namespace gpumemd::cli
