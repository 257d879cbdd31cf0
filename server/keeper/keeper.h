#pragma once

#include <chrono>
#include <deque>
#include <optional>

#include "server/keeper/record_store.h"
#include "server/keeper/rendezvous.h"

namespace gpumemd::keeper {

// Serves a store to one daemon at a time, which must be of this process's user. It never blocks on
// a socket.
class Keeper {
 public:
  // Both descriptors stay the caller's. `stop` becomes readable when it is time to end. A keeper
  // that a daemon started has a `rendezvous`. Nobody else would end such a keeper, so it exits
  // after ten minutes without a daemon, or at once if it holds nothing or no daemon could find it.
  Keeper(int listener, int stop, std::optional<Rendezvous> rendezvous = {});

  // Attaches `caller` as the daemon if its `hello` allows, and replies.
  void Greet(UniqueFd caller, const Packet& hello);

  void Run();

 private:
  void ServeDaemon();
  void Accept();
  bool ShouldExit() const;

  const int listener_;
  const int stop_;
  const std::optional<Rendezvous> rendezvous_;
  RecordStore store_;
  std::chrono::steady_clock::time_point orphaned_ = std::chrono::steady_clock::now();
  UniqueFd daemon_;
  std::deque<UniqueFd> callers_;  // Accepted, and yet to say hello.
  // Given up for a moment to accept a daemon when the records have taken all other descriptors.
  UniqueFd spare_;
};

}  // namespace gpumemd::keeper
