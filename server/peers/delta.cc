#include "server/peers/delta.h"

#include "common/status.h"
#include "server/peers/digest.h"

namespace gpumemd::server {
namespace {

absl::StatusOr<std::optional<std::string>> MakePatch(const BundleChunks& earlier,
                                                     const BundleChunks& later, std::size_t index) {
  if (!earlier.HasLike(later, index)) return std::nullopt;
  ASSIGN_OR_RETURN(const ChunkHash hash_before, earlier.Hash(index));
  ASSIGN_OR_RETURN(const ChunkHash hash_now, later.Hash(index));
  if (hash_before == hash_now) return std::string();
  ASSIGN_OR_RETURN(const PlainChunk before, earlier.Plain(index));
  ASSIGN_OR_RETURN(const PlainChunk now, later.Plain(index));
  // A longer one would save little beside packing.
  return now.PatchFrom(before, now.size / 2);
}

}  // namespace

Delta::Delta(BundleChunks::Pointer earlier, std::shared_ptr<Budget> budget,
             std::function<bool(const Delta&)> make_room)
    : base_is_shared_(earlier->content().shared()),
      make_room_(std::move(make_room)),
      earlier_(std::move(earlier)),
      patches_(earlier_->chunks().size()),
      charge_(std::move(budget)) {}

std::string Delta::base_digest() const {
  const std::lock_guard lock(mutex_);
  return earlier_ ? earlier_->content().digests().value_or(Content::Digests()).of_bytes
                  : base_digest_;
}

std::uint64_t Delta::bytes() const {
  const std::lock_guard lock(mutex_);
  return charge_.bytes();
}

Delta::Patch Delta::Find(std::size_t index) const {
  const std::lock_guard lock(mutex_);
  return index < patches_.size() ? patches_[index].value_or(nullptr) : nullptr;
}

Delta::Patch Delta::Make(const BundleChunks& later, std::size_t index) {
  std::unique_lock lock(mutex_);
  if (index >= patches_.size()) return nullptr;
  const BundleChunks::Pointer earlier = earlier_;
  if (patches_[index] || !earlier) return patches_[index].value_or(nullptr);
  lock.unlock();
  // After a failure the chunk is sent whole, and that reports any that matters.
  std::optional<std::string> made = MakePatch(*earlier, later, index).value_or(std::nullopt);
  if (made) made->shrink_to_fit();
  Patch patch = made ? std::make_shared<std::string>(*std::move(made)) : nullptr;
  do {
    if (lock.lock(); index >= patches_.size() || patches_[index]) return patch;
    if (!patch || charge_.Add(patch->size()).ok()) return *(patches_[index] = patch);
    lock.unlock();
  } while (make_room_(*this));
  return patch;
}

BundleChunks::Pointer Delta::earlier() const {
  const std::lock_guard lock(mutex_);
  return earlier_;
}

void Delta::ReleaseEarlier() {
  if (base_is_shared_) DigestsOf(*earlier(), Uninterrupted).IgnoreError();
  std::string digest = base_digest();
  BundleChunks::Pointer released;
  const std::lock_guard lock(mutex_);
  base_digest_ = std::move(digest);
  released.swap(earlier_);
}

bool Delta::Clear() {
  const std::lock_guard lock(mutex_);
  const std::uint64_t bytes = charge_.bytes();
  patches_ = {};
  charge_.Refund(bytes);
  return bytes > 0;
}

}  // namespace gpumemd::server
