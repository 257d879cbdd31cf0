// Turning a bundle into descriptors for the keeper, and back.

#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/memory/pools.h"
#include "server/store/record.h"

namespace gpumemd::server {

// A record's file, and then its blocks.
using Parcel = std::vector<UniqueFd>;

// From then on nothing new is placed in the bundle's blocks, and they are never used again: a
// keeper that has missed a removal may still hand them to a later daemon.
absl::StatusOr<Parcel> Pack(const Bundle& bundle);

// Bundles that shared a block or a storage do so again if one unpacker makes them. Not thread-safe.
class Unpacker {
 public:
  explicit Unpacker(const Pools& pools) : pools_(pools) {}

  absl::StatusOr<Bundle> Unpack(const std::string& tenant, const std::string& name, Parcel parcel);

 private:
  struct AdoptedBlock {
    std::shared_ptr<Allocation> anchor;
    std::map<std::uint64_t, std::weak_ptr<Storage>> storages;  // By offset.
  };

  absl::StatusOr<std::shared_ptr<BlockPool>> PoolAt(const Record::Place& place) const;
  absl::StatusOr<std::shared_ptr<Storage>> Adopt(const std::string& tenant, const Record& record,
                                                 const Record::Storage& stored, Parcel& parcel);

  const Pools& pools_;
  std::map<std::pair<std::string, std::uint64_t>, AdoptedBlock> blocks_;  // By tenant and name.
};

}  // namespace gpumemd::server
