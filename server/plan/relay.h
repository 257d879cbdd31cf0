#pragma once

#include <span>
#include <vector>

#include "server/plan/pieces.h"

namespace gpumemd::server {

// A copy by way of a dense buffer, one window of the tensor at a time. Blocks of unrelated sizes
// cut each other into many pieces; each end by itself has only a few for each shard.
class Relay {
 public:
  static constexpr std::int64_t kMaxBufferBytes = 32 * kMiB;

  // Copies the pieces into the buffer, or out of it. Offsets at the buffer's end are from its
  // start.
  using Pass = absl::FunctionRef<absl::Status(const Pieces&)>;

  // The modes are paired by their positions.
  Relay(std::span<const BlockedMode> to, std::span<const BlockedMode> from,
        std::int64_t element_bytes);

  std::int64_t buffer_bytes() const { return buffer_bytes_; }
  // No pass has more pieces.
  double pieces_per_pass() const { return pieces_per_pass_; }
  double passes() const { return passes_; }

  absl::Status Run(Pass gather, Pass scatter) const;

 private:
  std::vector<BlockedMode> to_;
  std::vector<BlockedMode> from_;
  // A window's extents, and its strides in the buffer.
  std::vector<BlockedMode> window_;
  std::int64_t buffer_bytes_;
  double pieces_per_pass_ = 1;
  double passes_ = 2;
};

}  // namespace gpumemd::server
