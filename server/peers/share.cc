#include "server/peers/share.h"

#include "common/status.h"
#include "server/peers/delta_cache.h"
#include "server/persistence/file_io.h"

namespace gpumemd::server {

Share::Share(BundleChunks::Pointer bundle, std::size_t missing, std::uint64_t ticket)
    : bundle_(std::move(bundle)), ticket_(ticket), missing_bytes_(bundle_->chunks().size()) {
  for (std::size_t i = 0; i < missing; ++i) missing_bytes_[i] = bundle_->chunks()[i].size;
}

void Share::NoteFilled(std::size_t index, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (missing_bytes_[index] -= bytes; missing_bytes_[index] == 0) arrived_.notify_all();
}

std::vector<std::uint64_t> Share::MissingChunks() const {
  std::vector<std::uint64_t> indices;
  const std::lock_guard lock(mutex_);
  for (std::size_t i = 0; i < missing_bytes_.size(); ++i) {
    if (missing_bytes_[i] > 0) indices.push_back(i);
  }
  return indices;
}

bool Share::AwaitChunk(std::size_t index) {
  std::unique_lock lock(mutex_);
  return arrived_.wait_for(lock, std::chrono::milliseconds(50),
                           [&] { return missing_bytes_[index] == 0; });
}

absl::StatusOr<std::optional<OutgoingChunk>> Share::Read(const ChunksWanted& wanted,
                                                         std::size_t position) {
  last_read_ = Clock::now();
  const std::uint64_t index = wanted.indices[position];
  if (index >= bundle_->chunks().size()) {
    return Error(Reason::kOutOfRange, "there is no chunk {} among {}", index,
                 bundle_->chunks().size());
  }
  if (!AwaitChunk(index)) return std::nullopt;
  OutgoingChunk out{{.index = index}};
  ASSIGN_OR_RETURN(out.message.hash, bundle_->Hash(index));
  if (position < wanted.base_hashes.size() && wanted.base_hashes[position] == out.message.hash)
    return out;
  if (const auto patches = PatchesSince(wanted.base_digest, *bundle_, index)) {
    const auto joined = std::make_shared<std::string>();
    for (const Delta::Patch& patch : *patches) {
      out.message.patch_sizes.push_back(patch->size());
      *joined += *patch;
    }
    out.message.data = {AsBytes(*joined)};
    out.owner = joined;
    return out;
  }
  ASSIGN_OR_RETURN(PackedChunk packed, bundle_->Packed(index));
  out.message.codec = packed.codec;
  out.message.data = {packed.bytes};
  out.owner = std::move(packed.owner);
  return out;
}

}  // namespace gpumemd::server
