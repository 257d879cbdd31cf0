#pragma once

#include <memory>

#include "common/chunk.h"
#include "common/lender.h"
#include "server/memory/storage.h"
#include "server/tenancy/tenant.h"
#include "server/transfer/staging_pipeline.h"

namespace gpumemd::server {

// Reads a view from front to back, in pieces that the CPU can read. Not thread-safe.
class Download {
 public:
  // The bytes stay valid while `owner` is held. Holding it delays only the daemon's shutdown.
  struct Piece {
    Bytes bytes;
    std::shared_ptr<const void> owner;
  };

  // Earlier work on the view must have finished. `staging` is needed for a GPU.
  static absl::StatusOr<Download> Begin(View source, StagingPool* staging, const Lender& lender,
                                        ByteCounter& counter);

  std::uint64_t size() const { return source_.size(); }
  bool done() const { return delivered_ == source_.size(); }
  // The next piece, of at most one staging slot. Not to be called when done.
  absl::StatusOr<Piece> Next(Interrupt interrupt);

 private:
  using Slot = std::shared_ptr<StagingPool::Slot>;

  Download(View source, StagingPool* staging, const Lender& lender, ByteCounter& counter)
      : source_(std::move(source)), staging_(staging), lender_(&lender), counter_(&counter) {}

  std::uint64_t PieceSizeAt(std::uint64_t offset) const;
  // Starts to copy the piece at `offset` into a lent slot. Null if none can be had.
  absl::StatusOr<Slot> Prefetch(std::uint64_t offset, Interrupt interrupt);
  absl::StatusOr<Piece> FetchToHeap(std::uint64_t offset, Interrupt interrupt);

  View source_;
  StagingPool* staging_;
  const Lender* lender_;
  ByteCounter* counter_;
  std::unique_ptr<StagingPipeline> pipeline_;  // Null for a CPU. Drained before source_ lets go.
  Slot ahead_;  // The next piece, on its way while the last is being sent.
  std::uint64_t delivered_ = 0;
};

}  // namespace gpumemd::server
