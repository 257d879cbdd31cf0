#include "server/transfer/download.h"

#include <algorithm>
#include <vector>

#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<Download> Download::Begin(View source, StagingPool* staging, const Lender& lender,
                                         ByteCounter& counter) {
  Download download(std::move(source), staging, lender, counter);
  if (!download.done() && !download.source_.device().is_cpu()) {
    ASSIGN_OR_RETURN(download.pipeline_, StagingPipeline::Open(download.source_.device()));
  }
  return download;
}

absl::StatusOr<Download::Piece> Download::Next(Interrupt interrupt) {
  const std::uint64_t offset = delivered_;
  const std::uint64_t size = PieceSizeAt(offset);
  delivered_ += size;
  *counter_ += size;
  if (!pipeline_)
    return Piece{{source_.address().host() + offset, size}, lender_->Lend(source_.storage())};

  Slot slot = std::move(ahead_);
  if (!slot) {
    ASSIGN_OR_RETURN(slot, Prefetch(offset, interrupt));
  }
  if (!slot) return FetchToHeap(offset, interrupt);
  RETURN_IF_ERROR(Await(*std::exchange(slot->in_use_until, nullptr)));
  if (!done()) {
    ASSIGN_OR_RETURN(ahead_, Prefetch(delivered_, interrupt));
  }
  return Piece{{slot->data(), size}, lender_->Lend(slot)};
}

std::uint64_t Download::PieceSizeAt(std::uint64_t offset) const {
  constexpr std::uint64_t kPieceBytes = 2 * kMiB;  // Each is a message.
  static_assert(kPieceBytes <= StagingPool::kSlotBytes);
  return std::min(source_.size() - offset, kPieceBytes);
}

absl::StatusOr<Download::Slot> Download::Prefetch(std::uint64_t offset, Interrupt interrupt) {
  ASSIGN_OR_RETURN(Slot slot, staging_->Lend(interrupt));
  if (slot)
    RETURN_IF_ERROR(pipeline_->Fetch(source_.address() + offset, *slot, PieceSizeAt(offset)));
  return slot;
}

absl::StatusOr<Download::Piece> Download::FetchToHeap(std::uint64_t offset, Interrupt interrupt) {
  const std::uint64_t size = PieceSizeAt(offset);
  ASSIGN_OR_RETURN(const Slot slot, staging_->Take(interrupt));
  RETURN_IF_ERROR(pipeline_->Fetch(source_.address() + offset, *slot, size));
  RETURN_IF_ERROR(pipeline_->Drain());
  const auto copy = std::make_shared<std::vector<std::byte>>(slot->data(), slot->data() + size);
  return Piece{*copy, copy};
}

}  // namespace gpumemd::server
