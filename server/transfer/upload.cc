#include "server/transfer/upload.h"

#include <algorithm>
#include <cstring>

#include "common/status.h"

namespace gpumemd::server {
namespace {

// Copies runs of bytes out of a list of pieces.
class Gatherer {
 public:
  explicit Gatherer(std::span<const Bytes> pieces) : pieces_(pieces) {}

  void CopyTo(std::byte* to, std::uint64_t size) {
    while (size > 0) {
      const Bytes rest = pieces_.front().subspan(offset_);
      const std::uint64_t step = std::min<std::uint64_t>(size, rest.size());
      // Not std::ranges::copy, which GCC 12 compiles to a loop over single bytes.
      if (step > 0) std::memcpy(to, rest.data(), step);
      to += step;
      size -= step;
      offset_ = step == rest.size() ? 0 : offset_ + step;
      if (step == rest.size()) pieces_ = pieces_.subspan(1);
    }
  }

 private:
  std::span<const Bytes> pieces_;
  std::size_t offset_ = 0;
};

}  // namespace

absl::StatusOr<Upload> Upload::Begin(View target, StagingPool* staging, ByteCounter& counter) {
  ASSIGN_OR_RETURN(Storage::Writer writer, target.storage()->OpenWriter(target.range()));
  Upload upload(std::move(target), std::move(writer), staging, counter);
  if (upload.target_.size() > 0 && !upload.target_.device().is_cpu()) {
    ASSIGN_OR_RETURN(upload.pipeline_, StagingPipeline::Open(upload.target_.device()));
  }
  return upload;
}

absl::Status Upload::Write(std::span<const Bytes> pieces, Interrupt interrupt) {
  std::uint64_t end = written_;
  for (const Bytes piece : pieces) end += piece.size();
  if (end > target_.size()) {
    return Error(Reason::kIncompleteUpload, "the upload declared {} bytes but sent at least {}",
                 target_.size(), end);
  }
  *counter_ += end - written_;
  Gatherer source(pieces);
  if (!pipeline_) {
    source.CopyTo(target_.address().host() + written_, end - written_);
    written_ = end;
  }
  while (written_ < end) {
    const std::uint64_t size = std::min(end - written_, StagingPool::kSlotBytes);
    ASSIGN_OR_RETURN(const auto slot, staging_->Take(interrupt));
    source.CopyTo(slot->data(), size);
    RETURN_IF_ERROR(pipeline_->Send(*slot, target_.address() + written_, size));
    written_ += size;
  }
  return absl::OkStatus();
}

absl::Status Upload::Finish() {
  if (pipeline_) RETURN_IF_ERROR(pipeline_->Drain());
  if (written_ != target_.size()) {
    return Error(Reason::kIncompleteUpload, "the upload declared {} bytes but ended after {}",
                 target_.size(), written_);
  }
  if (landed_) landed_(target_);
  return absl::OkStatus();
}

}  // namespace gpumemd::server
