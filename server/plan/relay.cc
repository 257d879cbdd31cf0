#include "server/plan/relay.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "common/status.h"

namespace gpumemd::server {
namespace {

// At most one for each shard's whole blocks, and one for each block that the window cuts.
double Segments(const BlockedMode& mode, std::int64_t window) {
  if (mode.plain()) return 1;
  const std::int64_t cut =
      window < mode.extent ? 2 : std::min<std::int64_t>(window % mode.block_size, 1);
  return static_cast<double>(std::min(mode.shard_count, window / mode.block_size) + cut);
}

}  // namespace

Relay::Relay(std::span<const BlockedMode> to, std::span<const BlockedMode> from,
             std::int64_t element_bytes)
    : to_(to.begin(), to.end()),
      from_(from.begin(), from.end()),
      window_(to.size()),
      buffer_bytes_(element_bytes) {
  std::vector<std::size_t> innermost_first(to.size());
  std::iota(innermost_first.begin(), innermost_first.end(), 0);
  std::ranges::sort(innermost_first, {}, [to](std::size_t i) {
    return std::abs(to[i].block_size == 1 ? to[i].block_stride : to[i].stride);
  });
  double gathered = 1;
  double scattered = 1;
  for (const std::size_t i : innermost_first) {
    const std::int64_t extent = std::min(to[i].extent, kMaxBufferBytes / buffer_bytes_);
    const std::int64_t windows = ((to[i].extent - 1) / extent) + 1;
    window_[i] = BlockedMode::Plain(extent, buffer_bytes_);
    buffer_bytes_ *= extent;
    passes_ *= static_cast<double>(windows);
    gathered *= Segments(from[i], extent);
    scattered *= Segments(to[i], extent);
  }
  pieces_per_pass_ = std::max(gathered, scattered);
}

absl::Status Relay::Run(Pass gather, Pass scatter) const {
  constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();
  const std::size_t rank = window_.size();
  // The buffer as a whole tensor, of which only the present window exists.
  std::vector<BlockedMode> dense;
  std::vector<Window> windows;
  for (std::size_t i = 0; i < rank; ++i) {
    dense.push_back(BlockedMode::Plain(to_[i].extent, window_[i].stride));
    windows.push_back({0, window_[i].extent});
  }
  while (true) {
    RETURN_IF_ERROR(gather(*Pieces::Cut(dense, from_, windows, kUnlimited)));
    RETURN_IF_ERROR(scatter(*Pieces::Cut(to_, dense, windows, kUnlimited)));
    for (std::size_t i = 0;; ++i) {
      if (i == rank) return absl::OkStatus();
      const std::int64_t begin = windows[i].end % to_[i].extent;
      windows[i] = {begin, std::min(begin + window_[i].extent, to_[i].extent)};
      dense[i].origin = -begin * dense[i].stride;
      if (begin > 0) break;
    }
  }
}

}  // namespace gpumemd::server
