#include "client/cpp/transfer/pinned_ranges.h"

#include "client/cpp/objects/reference.h"

namespace gpumemd::internal {

void PinnedRanges::Add(const Mapping& mapping, const std::shared_ptr<Reference>& buffer) {
  const std::lock_guard lock(mutex_);
  std::erase_if(pinned_, [](const auto& entry) { return entry.second.mapping.expired(); });
  pinned_[mapping.data()] = {mapping.size(), PrivateAccess::OwnerOf(mapping), buffer};
}

std::optional<core::PinnedLocation> PinnedRanges::Find(Bytes bytes) {
  const std::lock_guard lock(mutex_);
  const auto next = pinned_.upper_bound(bytes.data());
  if (next == pinned_.begin()) return std::nullopt;
  const auto& [start, pinned] = *std::prev(next);
  const std::uint64_t offset =
      reinterpret_cast<std::uintptr_t>(bytes.data()) - reinterpret_cast<std::uintptr_t>(start);
  if (offset + bytes.size() > pinned.size || pinned.mapping.expired()) return std::nullopt;
  const std::shared_ptr<Reference> buffer = pinned.buffer.lock();
  if (!buffer || !buffer->owned() || !buffer->current()) return std::nullopt;
  return core::PinnedLocation{buffer->id(), offset};
}

}  // namespace gpumemd::internal
