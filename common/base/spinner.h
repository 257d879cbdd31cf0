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

// Locks a mutex that others hold only briefly. It spins first, because a contended std::mutex
// sleeps at once, for much longer than such a hold.
inline std::unique_lock<std::mutex> LockBriefly(std::mutex& mutex) {
  constexpr int kTries = 100;
  for (int i = 0; i < kTries; ++i, Relax()) {
    if (mutex.try_lock()) return {mutex, std::adopt_lock};
  }
  return std::unique_lock(mutex);
}

// Adaptive busy-waiting, which saves a sleep and a wakeup when another thread is about to answer.
// With too few CPUs spinning only keeps that thread from running, so the spinner keeps an account:
// a failed spin costs its time, a successful one earns the cost of a sleep, and while the balance
// is negative only every 50th wait spins. It never yields, which beside a busy thread would cost a
// time slice. Not thread-safe.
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
