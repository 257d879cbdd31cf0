// Choosing which daemon of a fleet to copy from, with no coordinator.
//
// A load takes a ticket, and then asks every peer for its own. Asking moves the peer's clock on, so
// a load sees all that have an earlier ticket, and all loads agree on their order. By their places
// in it they form binary trees: beneath the daemons that have everything, or if there are none,
// beneath the earliest, which alone goes to the source.

#pragma once

#include <optional>
#include <set>
#include <string>

#include "server/peers/peers.h"

namespace gpumemd::server {

struct Parent {
  PeerAddress peer;
  std::uint64_t instance;
};

// Nothing if this daemon is to go to the source. `failed` are the instances to pass over.
absl::StatusOr<std::optional<Parent>> ChooseParent(Peers& peers, const std::string& tenant,
                                                   const ContentQuery& own,
                                                   const std::set<std::uint64_t>& failed,
                                                   Interrupt interrupt);

}  // namespace gpumemd::server
