#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "client/cpp/session/connection.h"
#include "gpumemd/tensor.h"
#include "gpumemd/v1/memory.pb.h"

namespace gpumemd::internal {

// Keeps memory from being published while several calls write it; see Write in memory.proto. What
// is still open when this is destroyed is ended in the background. Not thread-safe.
class MultiCallWrite {
 public:
  explicit MultiCallWrite(Connection& connection)
      : connection_(connection), lease_(connection.lease()) {}
  MultiCallWrite(const MultiCallWrite&) = delete;
  MultiCallWrite& operator=(const MultiCallWrite&) = delete;
  ~MultiCallWrite();

  // For calls that tile a range: the `part_of` that each must send. Makes no call.
  v1::Write Declare(std::uint64_t offset, std::uint64_t size);
  // Notes that each of those calls took effect exactly once, so that the daemon has ended the
  // write.
  void MarkCovered() { open_.clear(); }

  // For any other calls: opens a write to the memory that each tensor spans.
  absl::Status Begin(std::span<const Tensor> destinations);
  // Ends the write now.
  absl::Status End();

 private:
  Connection& connection_;
  const Lease& lease_;
  std::vector<std::uint64_t> open_;  // The ids that the daemon may have open.
};

}  // namespace gpumemd::internal
