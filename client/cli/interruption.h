#pragma once

#include <array>
#include <csignal>
#include <stop_token>
#include <thread>

namespace gpumemd::cli {

// Turns the first Ctrl-C, SIGTERM or SIGHUP into a request to stop; a second one ends the process.
// At most one of these may exist.
class Interruption {
 public:
  Interruption();
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  std::stop_token token() const { return source_.get_token(); }

  // If there was a signal, ends the process by it, which tells a shell to stop its script too.
  static void PassOn();

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP};

  std::array<struct sigaction, kSignals.size()> previous_ = {};
  std::stop_source source_;
  std::jthread watcher_;
};

}  // namespace gpumemd::cli
