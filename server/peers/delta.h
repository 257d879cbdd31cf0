#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "server/peers/bundle_chunks.h"
#include "server/tenancy/budget.h"

namespace gpumemd::server {

// The patches that lead from one version of a name to the next. Each is made once, from the two
// versions' memory, and then serves every daemon that has the earlier one. Thread-safe.
class Delta {
 public:
  // Null for a chunk that has changed too much, or whose patch there was no room for.
  using Patch = std::shared_ptr<const std::string>;

  // `make_room` frees some of the budget, or returns false.
  Delta(BundleChunks::Pointer earlier, std::shared_ptr<Budget> budget,
        std::function<bool(const Delta&)> make_room);

  // Whether another daemon may have the earlier version.
  bool base_is_shared() const { return base_is_shared_; }
  // The digest of the earlier version's bytes; empty if it is not known.
  std::string base_digest() const;
  std::uint64_t bytes() const;

  // A chunk's patch, if it has been made. It is empty if the chunk has not changed.
  Patch Find(std::size_t index) const;
  // Like Find, but makes the patch if need be. `later` has that chunk's bytes.
  Patch Make(const BundleChunks& later, std::size_t index);

  // The earlier version. Null after ReleaseEarlier, and no patch is made from then on.
  BundleChunks::Pointer earlier() const;
  void ReleaseEarlier();
  // Drops the patches. Returns whether that freed any of the budget.
  bool Clear();

 private:
  const bool base_is_shared_;
  const std::function<bool(const Delta&)> make_room_;

  mutable std::mutex mutex_;  // Guards what follows.
  BundleChunks::Pointer earlier_;
  std::string base_digest_;  // Set by ReleaseEarlier.
  std::vector<std::optional<Patch>> patches_;
  Charge charge_;
};

}  // namespace gpumemd::server
