#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "server/peers/share.h"

namespace gpumemd::server {

// Finds what other daemons ask for: among the loads in progress, the versions that are being
// copied, and the catalogue. A key is a bundle's digest, or the fingerprint of its source.
// Thread-safe.
class ShareTable {
 public:
  // `context` must outlive this.
  explicit ShareTable(const TierContext& context) : context_(context) {}

  // Each of these three can be found for as long as the result lives.
  // A load in progress. Its ticket is later than that of any daemon that has asked here.
  std::shared_ptr<Share> BeginArrival(const std::string& tenant, const std::string& key,
                                      BundleChunks::Pointer draft, std::size_t missing);
  // A name's current version, by its digest.
  absl::StatusOr<std::shared_ptr<Share>> OpenName(const BundleTable::Key& name,
                                                  Interrupt interrupt);
  // Only what is complete or has an earlier ticket than the asker's, so that no two daemons can
  // wait for each other. Else kAbandoned.
  absl::StatusOr<std::shared_ptr<Share>> OpenContent(const std::string& tenant,
                                                     const ContentQuery& query);

  // The ticket of what OpenContent would give to anyone.
  std::optional<std::uint64_t> Find(const std::string& tenant, const ContentQuery& query);

 private:
  using Key = std::pair<std::string, std::string>;

  // The open share with the earliest ticket, or null.
  std::shared_ptr<Share> FindOpen(const Key& key);
  std::optional<BundleTable::Key> FindInCatalogue(const Key& key) const;
  // Called with mutex_ held.
  std::shared_ptr<Share> Add(const Key& key, BundleChunks::Pointer bundle, std::size_t missing,
                             std::uint64_t ticket);

  const TierContext& context_;

  std::mutex mutex_;  // Guards what follows.
  std::multimap<Key, std::weak_ptr<Share>> open_;
  std::uint64_t latest_ticket_ = kComplete;
};

}  // namespace gpumemd::server
