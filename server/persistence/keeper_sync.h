#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "server/catalogue/bundle_table.h"
#include "server/memory/pools.h"
#include "server/persistence/descriptor_quota.h"
#include "server/persistence/inherited_mappings.h"
#include "server/persistence/keeper_link.h"

namespace gpumemd::server {

// How to reach a keeper.
struct KeeperOptions {
  // For messages, such as "the keeper at PATH".
  std::string name;
  // Fails as KeeperLink::Connect does. Called by one thread at a time.
  std::function<absl::StatusOr<KeeperLink>()> connect;
};

// Keeps the keeper's records equal to a table's bundles and the logs of mappings: adopts what it
// finds there, writes each change, and refills a keeper that has been away. Thread-safe.
class KeeperSync final : private BundleTable::Journal {
 public:
  // Adopts all that it can. A keeper that is not running is no error, as it holds nothing; one that
  // runs but will not attach is, as its names would be missing. The references must outlive the
  // result.
  static absl::StatusOr<std::unique_ptr<KeeperSync>> Start(KeeperOptions keeper, BundleTable& table,
                                                           const Pools& pools,
                                                           InheritedMappings& inherited);
  KeeperSync(const KeeperSync&) = delete;
  KeeperSync& operator=(const KeeperSync&) = delete;
  // Leaves the records as they are.
  ~KeeperSync() override;

  // Stops the thread that refills the keeper and reconnects to it.
  void StopWatching();
  // Stops watching, and makes a last try to give the keeper what it lacks. Does nothing after
  // StopWatching.
  void Stop();

  KeeperState state() const {
    return attached_ && !silent_ ? KeeperState::kAttached : KeeperState::kAway;
  }

  // The first `limit` records that could not be adopted, of one tenant or of all.
  std::vector<StrandedBundle> Stranded(const std::optional<std::string>& tenant,
                                       std::size_t limit) const;

  // This daemon's log of a tenant's mappings, which the keeper is given when it is first needed.
  absl::StatusOr<std::shared_ptr<MappingLog>> LogOf(const std::string& tenant);

 private:
  using Key = BundleTable::Key;

  KeeperSync(KeeperOptions keeper, BundleTable& table, const Pools& pools,
             InheritedMappings& inherited);

  absl::StatusOr<bool> Write(const Key& key, const Bundle* bundle) override;
  bool Has(const Key& key) const override;

  // Puts a record, or removes it if `pack` gives no descriptors. Returns whether the keeper has
  // confirmed that. `pack` is called only if there is a keeper.
  absl::StatusOr<bool> Send(const std::string& key,
                            absl::FunctionRef<absl::StatusOr<RecordDescriptors>()> pack);
  // A null `log` is removed.
  void SendLog(const std::string& key, const std::shared_ptr<MappingLog>& log);

  // These run on one thread at a time.
  absl::Status Attach();
  absl::Status AdoptAll(KeeperLink& link, const std::vector<KeeperLink::Listed>& records);
  // Gives the keeper all that it lacks.
  void Refill();
  bool IsUnexportable(const Key& key) const;
  bool IsAlive();
  void Watch(const std::stop_token& stop);

  const KeeperOptions keeper_;
  BundleTable& table_;
  const Pools& pools_;
  InheritedMappings& inherited_;
  // Tells this daemon's logs from others'.
  const std::uint64_t log_number_ = SecretSource().Next64();
  std::atomic<bool> attached_ = false;
  std::atomic<bool> silent_ = false;
  // The keeper has refused something for lack of room, and nothing has made any since.
  std::atomic<bool> full_ = false;

  std::mutex link_mutex_;  // Guards what follows. Taken after the table's locks.
  std::optional<KeeperLink> link_;
  DescriptorQuota quota_;
  // While it is an error, a keeper may have records that no change can reach, so changes fail.
  absl::Status cut_off_;

  mutable std::mutex mutex_;  // Guards what follows. Taken last.
  // Names for which the keeper may have a record that this daemon wrote, adopted or was told to
  // remove. For these the table is right; any other record is one to adopt.
  std::set<Key> superseded_;
  // Names whose memory the driver cannot export, and of which the keeper is known to have no
  // record. They stay unkept until they change, so Refill skips them.
  std::set<Key> unexportable_;
  std::map<Key, std::string> stranded_;                      // With the cause.
  std::map<std::string, std::shared_ptr<MappingLog>> logs_;  // This daemon's, by key.
  std::set<std::string> kept_logs_;

  std::jthread watcher_;
};

}  // namespace gpumemd::server
