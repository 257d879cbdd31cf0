// What identifies a bundle on any daemon. peer.proto specifies it.

#pragma once

#include "server/peers/bundle_chunks.h"

namespace gpumemd::server {

// Hashes the chunks that have not been, where they are.
absl::StatusOr<Content::Digests> DigestsOf(const BundleChunks& bundle, Interrupt interrupt);

}  // namespace gpumemd::server
