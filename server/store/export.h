#pragma once

#include <memory>
#include <span>
#include <vector>

#include "server/memory/storage.h"

namespace gpumemd::server {

// Storage that a client may map. While this lives, so does the storage. Immutable.
class Export {
 public:
  struct Range {
    std::size_t block = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };

  // The views' zeroing must have finished.
  static absl::StatusOr<std::shared_ptr<const Export>> Create(std::span<const View> views,
                                                              bool writable);

  // A storage in each distinct block.
  const std::vector<const Storage*>& blocks() const { return blocks_; }
  // One for each view.
  const std::vector<Range>& ranges() const { return ranges_; }
  // A new descriptor for one of blocks(), which from then on takes no new storage.
  absl::StatusOr<UniqueFd> OpenBlock(std::size_t index) const;

 private:
  explicit Export(bool writable) : writable_(writable) {}

  const bool writable_;
  std::vector<std::shared_ptr<void>> held_;
  std::vector<const Storage*> blocks_;
  std::vector<Range> ranges_;
};

// An export, until its client redeems it.
using Ticket = std::shared_ptr<const Export>;

}  // namespace gpumemd::server
