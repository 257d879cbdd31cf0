#pragma once

#include <chrono>
#include <deque>
#include <optional>

#include "server/keeper/rendezvous.h"
#include "server/keeper/shelf.h"

namespace gpumemd::keeper {

// Serves a shelf to one daemon at a time, of this process's user alone. It never waits for a peer.
class Keeper {
 public:
  // For a keeper that a daemon started for itself, and that nobody else would end.
  struct Private {
    Rendezvous rendezvous;
    // It ends when it has been without a daemon for this long, or at once if none could use it.
    std::chrono::milliseconds orphan_lifetime = std::chrono::minutes(10);
  };

  // Both descriptors stay the caller's. `stop` becomes readable when it is time to end.
  Keeper(int listener, int stop, std::optional<Private> privacy = {});

  // Attaches `caller` as the daemon if its `hello` allows, and replies.
  void Greet(UniqueFd caller, const Packet& hello);

  void Run();

 private:
  void ServeDaemon();
  void Accept();
  bool IsForsaken() const;

  const int listener_;
  const int stop_;
  const std::optional<Private> privacy_;
  Shelf shelf_;
  std::chrono::steady_clock::time_point orphaned_ = std::chrono::steady_clock::now();
  UniqueFd daemon_;
  std::deque<UniqueFd> callers_;  // Accepted, and yet to say hello.
  // Given up for a moment to accept a daemon when the records have taken all other descriptors.
  UniqueFd spare_;
};

}  // namespace gpumemd::keeper
