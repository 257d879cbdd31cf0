#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "server/memory/pools.h"
#include "server/store/bundle_table.h"
#include "server/store/keeper_link.h"

namespace gpumemd::server {

// Keeps the keeper's records equal to a table's bundles: adopts what it finds there, writes each
// change, and refills a keeper that has been away. Thread-safe.
class Custody final : private BundleTable::Journal {
 public:
  // Adopts all that it can. A keeper that is not running is no error, as it holds nothing; one that
  // runs but will not attach is, as its names would be missing. The table and the pools must
  // outlive the result.
  static absl::StatusOr<std::unique_ptr<Custody>> Start(const std::string& path, BundleTable& table,
                                                        const Pools& pools);
  Custody(const Custody&) = delete;
  Custody& operator=(const Custody&) = delete;
  // Leaves the records as they are.
  ~Custody() override;

  KeeperState state() const { return attached_ ? KeeperState::kAttached : KeeperState::kAway; }
  // The first `limit`, of one tenant or of all.
  std::vector<StrandedBundle> Stranded(const std::optional<std::string>& tenant,
                                       std::size_t limit) const;

 private:
  using Key = BundleTable::Key;

  Custody(std::string path, BundleTable& table, const Pools& pools)
      : path_(std::move(path)), table_(table), pools_(pools) {}

  absl::StatusOr<bool> Write(const Key& key, const Bundle* bundle) override;
  bool Has(const Key& key) const override;

  // These run on one thread at a time.
  absl::Status Attach();
  absl::Status AdoptAll(KeeperLink& link);
  void Watch(const std::stop_token& stop);

  const std::string path_;
  BundleTable& table_;
  const Pools& pools_;
  std::atomic<bool> attached_ = false;

  std::mutex link_mutex_;  // Guards link_. Taken after the table's locks.
  std::optional<KeeperLink> link_;

  mutable std::mutex mutex_;  // Guards what follows. Taken last.
  // Names for which the keeper may have a record that this daemon wrote, adopted or was told to
  // remove. For these the table is right; any other record is one to adopt.
  std::set<Key> superseded_;
  std::map<Key, std::string> stranded_;  // With the cause.

  std::jthread watcher_;
};

}  // namespace gpumemd::server
