#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

#include "server/tenancy/limits.h"

namespace gpumemd::server {

// The operations that move bytes, as usage and metrics tell them apart.
enum class Transfer : std::uint8_t {
  kUpload,
  kDownload,
  kSharedUpload,
  kSharedDownload,
  kCopy,
  kPlan,
  kLoad,
  kMove,
  kFromSource,
  kFromPeer,
  kToPeer
};
inline constexpr auto kTransferNames = std::to_array<std::string_view>(
    {"upload", "download", "shared_upload", "shared_download", "copy", "plan", "load", "move",
     "from_source", "from_peer", "to_peer"});

using ByteCounter = std::atomic<std::uint64_t>;

// How bundles have fared since the daemon started. BundleInfo documents them. Thread-safe.
struct TierCounters {
  std::atomic<std::uint64_t> hits = 0;
  std::atomic<std::uint64_t> evictions = 0;
  std::atomic<std::uint64_t> wakes = 0;
  std::atomic<std::uint64_t> wake_us = 0;
};

// What a tenant has going on, memory apart, which the pools count. Thread-safe.
struct Tenant {
  ByteCounter& transferred(Transfer kind) {
    return transferred_bytes.at(static_cast<std::size_t>(kind));
  }

  BoundedCounter leases;
  BoundedCounter calls;
  BoundedCounter descriptor_connections;
  BoundedCounter rings;
  // Other daemons' calls: those that read chunks, and the rest.
  BoundedCounter peer_reads;
  BoundedCounter peer_calls;
  // Work on files that its call has given up, and that has not ended.
  BoundedCounter stuck_loads;
  std::array<ByteCounter, kTransferNames.size()> transferred_bytes{};
  TierCounters tiers;
};

}  // namespace gpumemd::server
