#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/lender.h"
#include "gpumemd/info.h"
#include "server/catalogue/background_loads.h"
#include "server/catalogue/bundle_table.h"
#include "server/catalogue/declared_models.h"
#include "server/device/backend.h"
#include "server/leases/lease_table.h"
#include "server/memory/pools.h"
#include "server/memory/staging_pool.h"
#include "server/peers/peers.h"
#include "server/persistence/keeper_sync.h"
#include "server/tenancy/principal.h"
#include "server/tiers/waker.h"
#include "server/tiers/write_behind.h"

namespace gpumemd::server {

struct EngineOptions {
  MemoryLimits memory;
  Limits limits = kLimits;
  std::optional<KeeperOptions> keeper = {};
  // Without a folder, there is no store.
  StoreOptions store = {};
  // A bundle is safe from other tenants' evictions for this long after its last use.
  std::chrono::milliseconds eviction_grace = std::chrono::seconds(60);
  PeerOptions peers = {};
};

// The daemon without its protocol: owns the devices and everything on them. Thread-safe.
class Engine {
 public:
  // Adopts what the keeper and the state folder have.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(Backend backend,
                                                        const EngineOptions& options);

  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Drains the streams and waits for lent memory, then releases device memory, pinned memory,
  // events and streams, and the contexts, in that order. No call may be in progress.
  ~Engine();

  // Makes all further calls fail, and ends all leases, which interrupts the calls in progress.
  // Gives the keeper what it lacks. Not to be called by two threads at once.
  void Close();
  // An error once the engine is closed or a device is lost.
  absl::Status status() const;

  DaemonInfo GetInfo(const Principal& principal) const;
  // The usage of one tenant, or of all that have had a lease or a bundle.
  Usage GetUsage(const std::optional<std::string>& tenant = {}) const;
  // By tenant. See Pools::SetQuotas.
  absl::Status SetQuotas(const std::map<std::string, Quota>& quotas);

  const Limits& limits() const { return limits_; }

  Executor& executor() { return executor_; }
  const Pools& pools() const { return pools_; }
  // Null without a GPU.
  const std::shared_ptr<StagingPool>& staging() const { return staging_; }
  // For memory that others may hold after their call has ended.
  const Lender& lender() const { return lender_; }
  BundleTable& bundles() { return bundles_; }
  DeclaredModels& declared_models() { return declared_models_; }
  BackgroundLoads& background_loads() { return background_loads_; }
  Peers& peers() { return peers_; }
  // Null without a state folder.
  BundleStore* store() { return store_.get(); }
  Evictor& evictor() { return evictor_; }
  Waker& waker() { return waker_; }
  WriteBehind& write_behind() { return write_behind_; }
  LeaseTable& leases() { return leases_; }
  InheritedMappings& inherited_mappings() { return inherited_mappings_; }
  // Null without a keeper.
  KeeperSync* keeper_sync() { return keeper_sync_.get(); }
  // As LeaseTable::Holders, without those whose mappings through an earlier daemon have ended.
  std::vector<std::shared_ptr<const Holder>> Holders(const std::optional<std::string>& tenant);

 private:
  Engine(Backend backend, std::shared_ptr<StagingPool> staging, std::unique_ptr<BundleStore> store,
         const EngineOptions& options);

  // Destroyed from the last to the first, which is the order of shutdown.
  const Limits limits_;
  const Backend backend_;
  const std::shared_ptr<StagingPool> staging_;
  Pools pools_;
  TenantBudgets budgets_;
  const std::unique_ptr<BundleStore> store_;
  BundleTable bundles_;
  DeclaredModels declared_models_;
  BackgroundLoads background_loads_;
  Executor executor_;
  LeaseTable leases_;
  mutable InheritedMappings inherited_mappings_{leases_};
  std::unique_ptr<KeeperSync> keeper_sync_;
  const TierContext tiers_;
  Evictor evictor_{tiers_};
  Waker waker_{tiers_, evictor_};
  WriteBehind write_behind_{tiers_};
  Peers peers_;
  const Lender lender_;
};

}  // namespace gpumemd::server
