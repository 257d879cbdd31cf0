#pragma once

#include <memory>

#include "server/auth/authenticator.h"
#include "server/peers/peer_link.h"

namespace gpumemd::server {

// Reaches other daemons by gRPC, with this one's credentials as they are at the time.
// `authenticator` must outlive it.
std::unique_ptr<PeerDialer> MakePeerDialer(const Authenticator& authenticator);

}  // namespace gpumemd::server
