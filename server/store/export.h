#pragma once

#include <memory>
#include <span>
#include <vector>

#include "server/store/holder.h"

namespace gpumemd::server {

// Storage that a client may map. While this lives, so does the storage. Immutable.
class Export {
 public:
  struct Range {
    std::size_t block = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };

  // The views' zeroing must have finished. `holder` may have `limit` exports.
  static absl::StatusOr<std::shared_ptr<const Export>> Create(std::span<const View> views,
                                                              bool writable,
                                                              std::shared_ptr<Holder> holder,
                                                              std::uint64_t limit);
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;
  ~Export();

  // A storage in each distinct block.
  const std::vector<const Storage*>& blocks() const { return blocks_; }
  // One for each view.
  const std::vector<Range>& ranges() const { return ranges_; }
  // A new descriptor for one of blocks(), which from then on takes no new storage.
  absl::StatusOr<UniqueFd> OpenBlock(std::size_t index) const;

 private:
  Export(bool writable, std::shared_ptr<Holder> holder)
      : writable_(writable), holder_(std::move(holder)) {}

  const bool writable_;
  const std::shared_ptr<Holder> holder_;
  std::vector<std::shared_ptr<Storage>> storages_;
  std::vector<Storage::Writer> writers_;
  std::vector<const Storage*> blocks_;
  std::vector<Range> ranges_;
};

// An export, until its client redeems it.
using Ticket = std::shared_ptr<const Export>;

}  // namespace gpumemd::server
