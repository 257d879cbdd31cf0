#pragma once

#include <algorithm>
#include <chrono>
#include <mutex>

namespace gpumemd {

// Tells the CPU that this thread is spinning.
inline void Relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// Locks a mutex that others hold only briefly. By itself it would sleep at once, for much longer.
inline std::unique_lock<std::mutex> LockBriefly(std::mutex& mutex) {
  constexpr int kTries = 100;
  for (int i = 0; i < kTries; ++i, Relax()) {
    if (mutex.try_lock()) return {mutex, std::adopt_lock};
  }
  return std::unique_lock(mutex);
}

// Busy-waits for another thread, in the hope of sparing both a sleep, for as long as that pays.
// With too few CPUs it does not: the other thread is not running, and the spin keeps it from that.
// So a spin that fails is charged its time, one that succeeds earns what a sleep costs, and in debt
// only every 50th wait spins. It never yields, which beside a busy thread would cost a time slice.
// Not thread-safe.
class Spinner {
 public:
  // Returns whether `ready` became true.
  bool Spin(const auto& ready) {
    if (ready()) return true;
    if (credit_ < Duration::zero()) {
      credit_ += kLongestSpin / 50;
      return false;
    }
    const auto end = std::chrono::steady_clock::now() + kLongestSpin;
    do {
      for (int i = 0; i < kLooksPerClockRead; ++i) {
        Relax();
        if (!ready()) continue;
        credit_ = std::min(credit_ + kCostOfSleep, kMostCredit);
        return true;
      }
    } while (std::chrono::steady_clock::now() < end);
    credit_ -= kLongestSpin;
    return false;
  }

 private:
  using Duration = std::chrono::microseconds;
  static constexpr Duration kLongestSpin{100};
  static constexpr Duration kCostOfSleep{20};
  static constexpr Duration kMostCredit{1000};
  static constexpr int kLooksPerClockRead = 32;

  Duration credit_ = 2 * kLongestSpin;
};

}  // namespace gpumemd
