#pragma once

#include <memory>
#include <span>
#include <vector>

#include "server/leases/holder.h"

namespace gpumemd::server {

// Storage that a client may map. While this lives, so does the storage. Immutable.
class Export {
 public:
  struct Range {
    std::size_t block = 0;
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
  };

  struct Options {
    bool writable = false;
    // The most exports that the holder may have.
    std::uint64_t limit = UINT64_MAX;
    std::shared_ptr<Budget> budget = nullptr;
    // If some of the views are copies, their originals, which count as mapped too.
    std::span<const View> originals = {};
  };

  // The views' zeroing must have finished.
  static absl::StatusOr<std::shared_ptr<const Export>> Create(std::span<const View> views,
                                                              std::shared_ptr<Holder> holder,
                                                              const Options& options);
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;
  ~Export();

  // A storage in each distinct block.
  const std::vector<const Storage*>& blocks() const { return blocks_; }
  // One for each view.
  const std::vector<Range>& ranges() const { return ranges_; }
  const Holder& holder() const { return *holder_; }
  // All the storage that it holds, perhaps with repetitions.
  const std::vector<std::shared_ptr<Storage>>& storages() const { return storages_; }
  // See ExportResponse.
  std::uint64_t lock_offset() const { return lock_offset_; }

  // Says that the holder can reach blocks() from now on.
  void MarkMapped() const;
  // A new descriptor for one of blocks(). MarkMapped must have been called.
  absl::StatusOr<UniqueFd> OpenBlock(std::size_t index) const;

 private:
  Export(std::shared_ptr<Holder> holder, const Options& options)
      : writable_(options.writable), holder_(std::move(holder)), charge_(options.budget) {}

  void Hold(const View& view);

  const bool writable_;
  const std::shared_ptr<Holder> holder_;
  const std::uint64_t lock_offset_ = holder_->NextLockOffset();
  Charge charge_;
  std::vector<std::shared_ptr<Storage>> storages_;
  std::vector<Storage::Writer> writers_;
  std::vector<const Storage*> blocks_;
  std::vector<Range> ranges_;
};

// An export, until its client redeems it.
using Ticket = std::shared_ptr<const Export>;

}  // namespace gpumemd::server
