#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "client/core/transfer.h"
#include "gpumemd/mapping.h"

namespace gpumemd::internal {

class Reference;

// The parts of this process's memory that are pinned buffers of a connection's. Thread-safe.
class PinnedRanges {
 public:
  // Notes that `mapping` shows the pinned `buffer`.
  void Add(const Mapping& mapping, const std::shared_ptr<Reference>& buffer);
  // Where `bytes` are, if one such buffer holds them all.
  std::optional<core::PinnedLocation> Find(Bytes bytes);

 private:
  struct Pinned {
    std::uint64_t size;
    std::weak_ptr<const void> mapping;
    std::weak_ptr<Reference> buffer;
  };

  std::mutex mutex_;                           // Guards what follows.
  std::map<const std::byte*, Pinned> pinned_;  // By address. Some may have expired.
};

}  // namespace gpumemd::internal
