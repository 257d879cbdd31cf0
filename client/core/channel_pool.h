#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "client/core/channel.h"

namespace gpumemd::core {

// A session's channels of one kind. They are made as transfers need them, and closed when idle.
// Thread-safe.
class ChannelPool {
 public:
  static constexpr std::size_t kMaxChannels = 32;
  static constexpr std::chrono::seconds kIdleTime{2};

  ChannelPool(Session& session, bool with_slots) : session_(session), with_slots_(with_slots) {}

  // Lends a channel to `use`. If no more can be made it waits for one, and fails only if there is
  // none at all. After such a refusal the daemon is not asked again for a while.
  Status Use(const Stripe& stripe, const std::function<Status(Channel&)>& use);
  void ForgetRefusal();

  // Whether a transfer that would fit inside a gRPC call should take a channel all the same. Making
  // one costs more than a few such transfers gain, so that waits until they come in numbers.
  bool PaysFor(std::uint64_t size);

  // Closes the idle channels, and each that is now in use when it comes back.
  void Reset();

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    std::unique_ptr<Channel> channel;
    std::uint64_t generation;
    Clock::time_point last_used;
  };

  StatusOr<Entry> Take(const Stripe& stripe);
  void Return(Entry entry, bool reusable);
  // Runs for as long as there are channels.
  void CloseIdleChannels();

  Session& session_;
  const bool with_slots_;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable returned_;
  std::condition_variable emptied_;
  std::deque<Entry> idle_;  // Longest idle first.
  std::size_t count_ = 0;   // Idle, in use or being made.
  std::uint64_t generation_ = 0;
  bool closing_idle_ = false;
  Status refusal_;
  Clock::time_point refused_until_;
  Clock::time_point counting_since_;
  std::uint64_t small_bytes_ = 0;  // Asked about since then.
};

}  // namespace gpumemd::core
