#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

#include "server/store/limits.h"

namespace gpumemd::server {

// The ways by which bytes move.
enum class Path : std::uint8_t {
  kUpload,
  kDownload,
  kSharedUpload,
  kSharedDownload,
  kCopy,
  kPlan,
  kLoad,
  kMove
};
inline constexpr auto kPathNames = std::to_array<std::string_view>(
    {"upload", "download", "shared_upload", "shared_download", "copy", "plan", "load", "move"});

using ByteCounter = std::atomic<std::uint64_t>;

// What a tenant has going on, memory apart, which the pools count. Thread-safe.
struct Tenant {
  ByteCounter& transferred(Path path) { return by_path.at(static_cast<std::size_t>(path)); }

  Tally leases;
  Tally calls;
  std::array<ByteCounter, kPathNames.size()> by_path{};
};

}  // namespace gpumemd::server
