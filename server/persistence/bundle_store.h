#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "server/catalogue/bundle_table.h"
#include "server/memory/pools.h"
#include "server/persistence/disk_accounts.h"
#include "server/persistence/stored_files.h"

namespace gpumemd::server {

struct StoreOptions {
  std::string state_dir;
  // By default three quarters of its file system.
  std::optional<std::uint64_t> limit;
};

// Keeps the state folder's records equal to a table's bundles, as far as they have a disk copy or a
// source. Thread-safe. It must outlive the bundles.
class BundleStore final : public BundleTable::Journal {
 public:
  using Key = BundleTable::Key;

  static absl::StatusOr<std::unique_ptr<BundleStore>> Open(const StoreOptions& options);
  ~BundleStore() override { Close(); }

  // Gives the table all that is stored, and deletes what earlier daemons left unfinished. It reads
  // no bundle's bytes. Call it once, before any change.
  absl::Status Restore(BundleTable& table, const Pools& pools);
  // No data file is deleted from now on, as the bundles will be destroyed.
  void Close() { closed_ = true; }

  const StateFolder& folder() const { return folder_; }
  DiskAccounts& accounts() { return accounts_; }
  // Chooses the name of a new data file. Destroying the result deletes the file, and refunds its
  // size to the tenant.
  std::shared_ptr<DiskCopy> NewCopy(const Key& key);

  // The files of a damaged bundle stay until its name is published or unpublished.
  void MarkDamaged(const Key& key, const absl::Status& cause);
  absl::Status DamageOf(const Key& key) const;
  // The first `limit` damaged bundles, of one tenant or of all. One whose name cannot be read goes
  // by that of its file.
  std::vector<StrandedBundle> Damaged(const std::optional<std::string>& tenant,
                                      std::size_t limit) const;

  absl::StatusOr<bool> Write(const Key& key, const Bundle* bundle) override;
  bool Has(const Key& key) const override;

 private:
  // What the folder has of one name.
  struct Entry {
    Key key;
    std::uint64_t record_bytes = 0;
    std::uint64_t record_checksum = 0;
    // The data file that its record refers to. There are more if the record is damaged, or if a
    // failed sync leaves it unknown which record is on disk.
    std::vector<std::shared_ptr<const DiskCopy>> copies = {};
    absl::Status damage = {};
    bool locked = false;
    std::string followed = {};  // The source, if the name follows it.
  };
  struct Found;

  BundleStore(StateFolder folder, std::uint64_t limit)
      : folder_(std::move(folder)), accounts_(limit) {}

  std::shared_ptr<DiskCopy> Own(const std::string& tenant, std::string file, std::uint64_t size);
  absl::Status ReadRecord(Found& found, const Pools& pools) const;
  absl::Status RecoverRecord(Found& found, const Pools& pools) const;
  void Adopt(Found& found, BundleTable& table);
  bool NeedsRecord(const std::string& stem, const Bundle& bundle) const;
  // Updates the lock in the record of an earlier version, for a name whose current one is not
  // stored.
  absl::Status SetLockOfEarlier(const std::string& stem, bool locked);
  // Without `contents`, the record is removed.
  absl::Status Commit(const std::string& stem, Entry next, std::string_view contents);

  const StateFolder folder_;
  DiskAccounts accounts_;
  std::atomic<bool> closed_ = false;

  mutable std::mutex mutex_;              // Guards what follows. Not held while the disk is used.
  std::map<std::string, Entry> entries_;  // By stem.
};

}  // namespace gpumemd::server
