#pragma once

#include <chrono>

#include "server/catalogue/bundle_table.h"
#include "server/leases/lease_table.h"
#include "server/memory/pools.h"
#include "server/memory/staging_pool.h"
#include "server/persistence/bundle_store.h"
#include "server/persistence/inherited_mappings.h"

namespace gpumemd::server {

// The parts of an engine that tiers work with. All outlive them.
struct TierContext {
  const Pools& pools;
  BundleTable& bundles;
  LeaseTable& leases;
  InheritedMappings& inherited_mappings;
  StagingPool* staging;  // Null without a GPU.
  BundleStore* store;    // Null without a state folder.
  // A bundle is safe from other tenants for this long after its last use.
  std::chrono::milliseconds grace;
};

}  // namespace gpumemd::server
