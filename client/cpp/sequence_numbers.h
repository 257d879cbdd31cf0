#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <set>
#include <string>

namespace gpumemd::internal {

// Numbers a lease's calls, and knows which are still awaited. Thread-safe.
class SequenceNumbers {
 public:
  // One call's number. The call counts as given up once this is gone.
  class Ticket {
   public:
    // Waits while too many calls are in flight for their numbers to fit gRPC's metadata, unless it
    // is `urgent`. There is room for as many urgent calls again.
    explicit Ticket(SequenceNumbers& numbers, bool urgent = false);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    std::uint64_t number() const { return number_; }
    // The value for `gpumemd-sequence`.
    const std::string& text() const { return text_; }

   private:
    SequenceNumbers& numbers_;
    std::uint64_t number_ = 0;
    std::string text_;
  };

 private:
  std::mutex mutex_;  // Guards what follows.
  std::condition_variable returned_;
  std::uint64_t last_ = 0;
  std::set<std::uint64_t> awaited_;
};

}  // namespace gpumemd::internal
