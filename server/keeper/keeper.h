#pragma once

#include <deque>

#include "server/keeper/shelf.h"

namespace gpumemd::keeper {

// Serves a shelf to one daemon at a time, of this process's user alone. It never waits for a peer.
class Keeper {
 public:
  // Both stay the caller's. `stop` becomes readable when it is time to end.
  Keeper(int listener, int stop) : listener_(listener), stop_(stop) {}

  void Run();

 private:
  void ServeDaemon();
  void Accept();
  void Greet(UniqueFd caller);

  const int listener_;
  const int stop_;
  Shelf shelf_;
  UniqueFd daemon_;
  std::deque<UniqueFd> callers_;  // Accepted, and yet to say hello.
  // Given up for a moment to accept a daemon when the records have taken all other descriptors.
  UniqueFd spare_;
};

}  // namespace gpumemd::keeper
