#pragma once

#include <chrono>
#include <memory>
#include <string>

namespace gpumemd {

// Answers as a daemon whose disk hangs: a load waits for its turn, reads 5 of 9 bytes, and then
// reports the same figures for ever.
class StuckDiskServer {
 public:
  explicit StuckDiskServer(std::chrono::milliseconds waiting_time);
  StuckDiskServer(const StuckDiskServer&) = delete;
  StuckDiskServer& operator=(const StuckDiskServer&) = delete;
  ~StuckDiskServer();

  std::string address() const;

 private:
  class Service;

  const std::unique_ptr<Service> service_;
};

}  // namespace gpumemd
