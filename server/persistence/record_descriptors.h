// Turning a bundle into descriptors for the keeper, and back.

#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/memory/pools.h"
#include "server/persistence/record.h"

namespace gpumemd::server {

// A sealed memfd with a record, then its blocks if it is resident, and then its segments.
using RecordDescriptors = std::vector<UniqueFd>;

// The descriptors for the keeper; none for a bundle that is not in memory. From then on nothing new
// takes the place of the bundle's storage: see Allocation::MarkKept.
absl::StatusOr<RecordDescriptors> Pack(const Bundle& bundle);

// Where a storage lay in an earlier daemon. It is not empty.
struct MappedStorage {
  Record::PoolId place;
  Record::Block block;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  bool staging = false;
};

// Bundles that shared a block or a storage do so again if one unpacker makes them. Not thread-safe.
class Unpacker {
 public:
  explicit Unpacker(const Pools& pools) : pools_(pools) {}

  absl::StatusOr<Bundle> Unpack(const std::string& tenant, const std::string& name,
                                RecordDescriptors descriptors);

  // The storage of a bundle that it has unpacked, or else one that only stands for the memory in
  // the accounts. With a `descriptor` of the block, the bytes can be reached in either case.
  absl::StatusOr<std::shared_ptr<Storage>> Adopt(const std::string& tenant,
                                                 const MappedStorage& stored,
                                                 UniqueFd* descriptor = nullptr);

 private:
  struct AdoptedBlock {
    std::shared_ptr<Allocation> anchor;
    std::map<std::uint64_t, std::weak_ptr<Storage>> storages;  // By offset.
  };

  absl::Status AdoptBuffers(const std::string& tenant, const Record& record,
                            RecordDescriptors& descriptors, Bundle& bundle);
  // The segments' descriptors are the last of `descriptors`.
  absl::Status AdoptSegments(const std::string& tenant, const Record& record,
                             RecordDescriptors& descriptors, Bundle& bundle);
  absl::StatusOr<std::shared_ptr<Storage>> AdoptStorage(const std::string& tenant,
                                                        const Record& record,
                                                        const Record::Storage& stored,
                                                        RecordDescriptors& descriptors);

  const Pools& pools_;
  std::map<std::pair<std::string, std::uint64_t>, AdoptedBlock> blocks_;  // By tenant and name.
};

}  // namespace gpumemd::server
